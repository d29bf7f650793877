"""The recipe's `objective` keys."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ductile.recipe.values import Amount, Limit, Section, Text

_KEYS_OF = {
    "causal": (),
    "dpo": ("beta", "loss", "gamma", "sft_weight", "reference"),
    "reward": (),
    "classify": ("labels", "class_weights"),
    "regress": ("labels", "loss", "delta"),
    "distill": ("teacher", "quantize", "kl", "temperature", "cross_entropy"),
}
_LOSSES = {"dpo": ("sigmoid", "ipo", "simpo"), "regress": ("squared", "huber")}


def _in_quotes(names: Any) -> Any:
    if isinstance(names, list | tuple | dict) and any(isinstance(name, bool) for name in names):
        raise ValueError("should have yes, no, on, off, true and false in quotes, since YAML reads them as flags")
    return names


class ObjectiveKeys(Section):
    name: Literal["causal", "dpo", "reward", "classify", "regress", "distill"] = "causal"
    """what to train for: see [Post-training](post-training.md)"""
    loss: Literal["sigmoid", "ipo", "simpo", "squared", "huber"] | None = None
    """for `dpo`: `sigmoid` (the default), `ipo` or `simpo`. For `regress`: `squared` (the default) or `huber`"""
    beta: Limit = 0.1
    """for `dpo`: the scale of the implicit reward. A larger one keeps the model closer to the reference"""
    gamma: Amount = 0.5
    """for `dpo` with `simpo`: the target reward margin"""
    sft_weight: Amount = 0.0
    """for `dpo`: the coefficient of the chosen answer's mean cross-entropy"""
    reference: Text | None = None
    """for `dpo`: the reference model's folder, name or `name@revision`. Null is the model before its first step"""
    labels: Annotated[tuple[Text, ...], BeforeValidator(_in_quotes), Field(min_length=1, max_length=1 << 16)] | None = (
        None
    )
    """for `classify` and `regress`: the names of the outputs, in order. Null finds them in the training data"""
    class_weights: Annotated[dict[Text, Amount], BeforeValidator(_in_quotes)] = Field(default_factory=dict)
    """for `classify`: a map from class names to their weights in the loss. The others have 1"""
    delta: Limit = 1.0
    """for `regress` with `huber`: the error at which the loss turns from squared to linear"""
    teacher: Text | None = None
    """for `distill`: the teacher's folder, name or `name@revision`"""
    quantize: Literal["nf4"] | None = None
    """for `distill`: quantise the teacher as it loads"""
    kl: Literal["forward", "reverse"] = "forward"
    """for `distill`: `forward` minimises KL(teacher, student), and `reverse` minimises KL(student, teacher)"""
    temperature: Limit = 1.0
    """for `distill`: divides both models' logits. The KL is multiplied by its square"""
    cross_entropy: Annotated[Amount, Field(le=1)] = 0.0
    """for `distill`: the share of the loss that is plain cross-entropy on the data's own tokens"""

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        given = [key for key, default in type(self).model_construct() if getattr(self, key) != default]
        for key in (key for key in given if key not in ("name", *_KEYS_OF[self.name])):
            users = " or ".join(name for name, keys in _KEYS_OF.items() if key in keys)
            raise ValueError(f"`{key}` is not read by `name: {self.name}`. It needs `name: {users}`")
        if self.loss and self.loss not in _LOSSES[self.name]:
            raise ValueError(f"the `loss` of {self.name} is {' or '.join(_LOSSES[self.name])}, not {self.loss}")
        for key, loss in (("gamma", "simpo"), ("delta", "huber")):
            if key in given and self.loss != loss:
                raise ValueError(f"`{key}` needs `loss: {loss}`")
        if self.reference and self.loss == "simpo":
            raise ValueError("`loss: simpo` uses no `reference`")
        if self.name == "distill" and not self.teacher:
            raise ValueError("`name: distill` needs a `teacher`")
        if self.labels and len(set(self.labels)) < len(self.labels):
            raise ValueError("`labels` has a name twice")
        return self
