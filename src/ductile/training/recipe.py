"""The recipe's keys, with their defaults and limits. docs/recipe.md explains each."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from ductile.files.dtypes import PRECISIONS
from ductile.optim.schedule import ScheduleKind
from ductile.state.options import JORDAN, AdamW, Clip, Coefficients, Muon


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Number = BeforeValidator(_not_a_flag)
Positive = Annotated[int, Number, Field(ge=1, lt=2**62)]
Count = Annotated[int, Number, Field(ge=0, lt=2**62)]
Amount = Annotated[float, Number, Field(ge=0)]
Limit = Annotated[float, Number, Field(gt=0)]
Fraction = Annotated[float, Number, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
Edges = tuple[Annotated[int, Number], ...]
Precision = Literal["fp32", "bf16", "fp16"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_is_default(cls, value: Any) -> Any:
        return {} if value is None else value


class Data(Section):
    train: Text
    eval: Text | None = None
    max_length: Annotated[Positive, Field(ge=2)] = 512
    pack: bool = False
    shuffle: bool = True


class Batch(Section):
    step_rows: Annotated[Positive, Field(le=1 << 24)] = 8
    micro_rows: Positive = 1


class MuonSettings(Section):
    lr: Amount | None = None
    weight_decay: Amount | None = None
    momentum: Fraction = 0.95
    nesterov: bool = True
    form: Literal["ema", "sgd"] = "ema"
    dampening: Fraction = 0.0
    scaling: Literal["adamw", "shape"] = "adamw"
    steps: Positive = 5
    coefficients: tuple[Coefficients, ...] = (JORDAN,)
    dtype: Literal["fp32", "bf16"] | None = None
    gram: bool = False


class OptimizerSettings(Section):
    name: Literal["adamw", "muon"] = "adamw"
    lr: Amount = 1e-4
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: Limit = 1e-8
    weight_decay: Amount = 0.0
    no_decay: tuple[Text, ...] = ()
    cautious: bool = False
    amsgrad: bool = False
    masters: bool = True
    clip: Limit | None = 1.0
    clip_value: Limit | None = None
    clip_tensor_norm: Limit | None = None
    non_finite: Literal["stop", "skip"] = "stop"
    schedule: ScheduleKind = "constant"
    warmup_steps: Count = 0
    decay_steps: Count | None = None
    final_lr_factor: Annotated[Amount, Field(le=1)] = 0.0
    muon: MuonSettings = MuonSettings()
    roles: dict[Text, Literal["adamw", "muon"]] = {}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.name != "muon" and (self.roles or self.muon != MuonSettings()):
            raise ValueError("`muon` and `roles` need `name: muon`")
        self.muon_options("fp32")
        return self

    def adamw_options(self) -> AdamW:
        return AdamW(self.lr, self.betas, self.eps, self.weight_decay, self.amsgrad, self.cautious)

    def muon_options(self, precision: str) -> Muon | None:
        if self.name != "muon":
            return None
        shared = {"lr": self.lr, "weight_decay": self.weight_decay, "cautious": self.cautious}
        fields: dict[str, Any] = shared | self.muon.model_dump(exclude_none=True)
        fields["dtype"] = PRECISIONS[self.muon.dtype or ("bf16" if precision == "bf16" else "fp32")]
        return Muon(**fields)

    def clip_options(self) -> Clip:
        return Clip(self.clip_value, self.clip_tensor_norm, self.clip)


class Moe(Section):
    balance_loss: Amount = 0.0
    bias_rate: Amount = 0.0


class Layout(Section):
    expert: Positive | Literal["all"] = 1
    owners: Literal["balanced"] | Edges | dict[Count, Edges | Literal["local"]] | None = None
    tensor: Positive = 1
    replicas: Positive = 1


class Checkpoints(Section):
    every_steps: Positive | None = None
    every_minutes: Limit | None = 30.0
    keep: Positive = 2
    resume_from: Text | None = None


class Logging(Section):
    every_steps: Positive = 1
    eval_every_steps: Positive | None = None


class Recipe(Section):
    model: Text
    init: Literal["pretrained", "random"] = "pretrained"
    output: Text
    seed: Count = 0
    steps: Positive | None = None
    epochs: Positive | None = None
    precision: Literal["auto", Precision] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: Annotated[Positive, Field(le=1024)] | Literal["auto"] = "auto"
    exact: bool = True
    recompute: bool = False
    prefetch: bool = True
    keep_gathered: bool = False
    freeze: tuple[Text, ...] = ()
    data: Data
    batch: Batch = Batch()
    optimizer: OptimizerSettings = OptimizerSettings()
    moe: Moe = Moe()
    lora: dict[str, Any] | None = None
    quantize: str | None = None
    layout: Layout = Layout()
    checkpoint: Checkpoints = Checkpoints()
    logging: Logging = Logging()

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("set either `steps` or `epochs`" + (", not both" if self.steps else ""))
        return self
