"""The recipe's keys, with their defaults and limits. docs/recipe.md explains each."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ductile.files.dtypes import PRECISIONS
from ductile.optim.schedule import ScheduleKind
from ductile.state.options import JORDAN, AdamW, Clip, Coefficients, Muon
from ductile.training.data_section import Data
from ductile.training.section import Amount, Count, Edges, Fraction, Limit, Positive, Precision, Section, Text


def _one_or_more(value: object) -> object:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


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
    roles: dict[Text, Literal["adamw", "muon"]] = Field(default_factory=dict)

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


class LoraSettings(Section):
    rank: Annotated[Positive, Field(le=1 << 16)] = 8
    alpha: Limit = 16.0
    dropout: Fraction = 0.0
    targets: Annotated[tuple[Text, ...], BeforeValidator(_one_or_more), Field(min_length=1)] | None = None
    rslora: bool = False
    dtype: Precision | None = None
    adapter: Text | None = None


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
    indexer_loss: Amount = 0.0
    lora: LoraSettings | None = None
    quantize: Text | dict[Text, Text | None] | None = None
    layout: Layout = Layout()
    checkpoint: Checkpoints = Checkpoints()
    logging: Logging = Logging()

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("set either `steps` or `epochs`" + (", not both" if self.steps else ""))
        return self
