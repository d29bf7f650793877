"""What the trainer needs of an objective: from a microbatch to a loss sum, its weight and named metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from ductile.data.microbatch import Microbatch
from ductile.data.source import RowKind
from ductile.objectives.language_model import LanguageModel
from ductile.parallel.contribution import Metric


@dataclass(frozen=True, eq=False)
class Loss:
    """One microbatch's part of a step's loss, which is the sum of all `sum`s over the sum of all `weight`s.

    Each metric is a sum that is averaged in the same way, or a pair of a sum and its own weight.
    """

    sum: Tensor
    weight: float
    metrics: Mapping[str, Metric] = field(default_factory=dict)


@dataclass(frozen=True)
class Frozen:
    """A second model that is sharded beside the trained one, and is never trained."""

    model: str | None = None  # a folder or a Hub name. None is the model as it was before the first step
    quantize: Literal["nf4"] | None = None


class Objective:
    """The base of all objectives. Implement `loss`, and set the attributes whose defaults do not fit."""

    rows: RowKind = "text"
    """What the data holds: `text` to predict, `pairs`, or texts labelled with `classes` or `numbers`."""
    scores: bool = False
    """Give the model a score head in place of its language-model head: one output, or one for each label."""
    labels: Sequence[str] | None = None
    """The names of the classes or numbers. By default they are found in the training data."""
    frozen: Frozen | None = None
    """The model that `loss` finds as `model.frozen`."""
    dropout: bool = True
    """False trains without the dropout of the model's config. LoRA's dropout stays."""
    one_pass: bool = False
    """Promises that `loss` runs only the trained model, once. A rank with no microbatch in a round then runs nothing.
    Otherwise it repeats another rank's microbatch and drops the result, so that all ranks make the same calls."""

    def check(self, module: Any) -> None:
        """Raise `InputError` for a transformers model that does not suit. Its weights are not loaded yet."""

    def loss(self, batch: Microbatch, model: LanguageModel) -> Loss:
        """Run `model.frozen` first, if at all, and then `model` once. Keep no state between calls."""
        raise NotImplementedError
