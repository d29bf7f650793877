"""The recipe's keys, with their defaults and limits. Their docstrings become docs/recipe-keys.md."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ductile.files.dtypes import PRECISIONS
from ductile.optim.schedule import Schedule, ScheduleKind
from ductile.recipe.data_keys import Data
from ductile.recipe.objective_keys import ObjectiveKeys
from ductile.recipe.token_keys import TokenKeys, Tokens
from ductile.recipe.values import (
    Amount,
    Count,
    Edges,
    Fraction,
    Limit,
    Positive,
    Precision,
    Section,
    Settings,
    Share,
    Text,
    exactly,
    off_as,
    one_or_more,
)
from ductile.recipe.watch_keys import BestKeys, EarlyStopping, Logging
from ductile.redaction import redact_all
from ductile.state.levels import Offload
from ductile.state.options import JORDAN, AdamW, Clip, Coefficients, Muon


class Batch(Section):
    step_rows: Annotated[Positive, Field(le=1 << 24)] = 8
    """the global batch size: rows per optimizer step, whatever the rank count"""
    micro_rows: Positive = 1
    """the microbatch size: rows that a rank runs in one forward and backward pass"""


class MuonSettings(Section):
    lr: Amount | None = None
    """Muon's peak learning rate. Null uses `optimizer.lr`"""
    weight_decay: Amount | None = None
    """Muon's weight decay. Null uses `optimizer.weight_decay`"""
    momentum: Fraction = 0.95
    """the momentum coefficient"""
    nesterov: bool = True
    """use Nesterov momentum"""
    form: Literal["ema", "sgd"] = "ema"
    """whether the momentum is a moving average or, as in SGD, a decayed sum. Only `sgd` takes a dampening"""
    dampening: Fraction = 0.0
    """the dampening of the momentum, as in `torch.optim.SGD`"""
    scaling: Literal["adamw", "shape"] = "adamw"
    """how the orthogonalised update is scaled: see [Optimizers](optimizers.md)"""
    steps: Positive = 5
    """the number of Newton-Schulz iterations"""
    coefficients: tuple[Coefficients, ...] = (JORDAN,)
    """the (a, b, c) of each Newton-Schulz iteration. The last one is used for the remaining iterations"""
    dtype: Literal["fp32", "bf16"] | None = None
    """the dtype of the Newton-Schulz iterations. Null is bf16 if `precision` is bf16, and otherwise fp32"""
    gram: bool = False
    """iterate on the Gram matrix, which is cheaper for matrices that are far from square"""


class OptimizerSettings(Section):
    name: Literal["adamw", "muon"] = "adamw"
    """`muon` uses Muon for the hidden matrices and AdamW for the rest: see [Optimizers](optimizers.md)"""
    lr: Amount = 1e-4
    """the peak learning rate"""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """AdamW's decay rates for the first and second moments"""
    eps: Limit = 1e-8
    """the term added to AdamW's denominator"""
    weight_decay: Amount = 0.0
    """decoupled weight decay, for every parameter that `no_decay` does not match"""
    no_decay: tuple[Text, ...] = ()
    """patterns of the parameter names that get no weight decay, such as `["*norm*", "*.bias"]`"""
    cautious: bool = False
    """cautious weight decay: decay an element only where the update also shrinks it"""
    amsgrad: bool = False
    """use AMSGrad, in which AdamW divides by the largest second moment so far"""
    masters: bool = True
    """keep master weights and optimizer state in fp32. False keeps them in `precision`"""
    clip: Limit | None = 1.0
    """clip the global gradient norm to this. Null turns it off"""
    clip_value: Limit | None = None
    """clip each gradient element to this magnitude"""
    clip_tensor_norm: Limit | None = None
    """clip each tensor's gradient norm to this"""
    non_finite: Literal["stop", "skip"] = "stop"
    """what to do with a step whose gradient is not finite. fp16 always skips"""
    schedule: ScheduleKind = "constant"
    """the learning-rate schedule. `wsd` is warm-up, stable, decay"""
    warmup_steps: Count | Share = 0
    """the length of the linear warm-up, in which step s uses lr x s / `warmup_steps`. Below 1, it is a share of the
    run's steps, rounded up"""
    decay_steps: Count | None = None
    """the length of `wsd`'s decay. Null is a tenth of the steps"""
    final_lr_factor: Annotated[Amount, Field(le=1)] = 0.0
    """the fraction of `lr` that the schedule decays towards"""
    muon: MuonSettings = MuonSettings()
    roles: dict[Text, Literal["adamw", "muon"]] = Field(default_factory=dict)
    """a map from patterns of parameter names to `muon` or `adamw`. Later patterns win"""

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

    def schedule_over(self, steps: int) -> Schedule:
        warmup = math.ceil(exactly(self.warmup_steps) * steps) if self.warmup_steps < 1 else int(self.warmup_steps)
        return Schedule(self.schedule, steps, warmup, self.decay_steps, self.final_lr_factor)

    def clip_options(self) -> Clip:
        return Clip(self.clip_value, self.clip_tensor_norm, self.clip)


class Moe(Section):
    balance_loss: Amount = 0.0
    """the coefficient of the load-balancing loss: see [Mixtures of experts](experts.md#balance)"""
    bias_rate: Amount = 0.0
    """how far a router's selection bias moves in a step"""


class LoraSettings(Section):
    rank: Annotated[Positive, Field(le=1 << 16)] = 8
    """the rank of each adapter"""
    alpha: Limit = 16.0
    """an adapter's output is multiplied by alpha / rank"""
    dropout: Fraction = 0.0
    """the dropout probability on an adapter's input"""
    targets: Annotated[tuple[Text, ...], BeforeValidator(one_or_more), Field(min_length=1)] | None = None
    """the matrices to adapt: `attention`, `mlp`, `experts`, `all`, or name suffixes. Null is attention and experts"""
    rslora: bool = False
    """rank-stabilised LoRA: divide alpha by the square root of the rank instead"""
    dtype: Precision | None = None
    """the dtype that the adapters compute in. Null uses `precision`"""
    adapter: Text | None = None
    """a PEFT adapter to start from: a folder, `owner/name` or `owner/name@revision`"""
    train: Annotated[tuple[Text, ...], BeforeValidator(one_or_more)] = ()
    """name suffixes of modules to train in full beside the adapters, such as `[embed_tokens, "*norm"]`"""
    tokens: Literal["auto"] | Tokens = "auto"
    """the tokens whose [rows are trained](tokens.md#with-lora) besides those of `tokens.add`. `auto` is the reserved
    tokens in the data that the base never learned"""


class Layout(Section):
    expert: Positive | Literal["all"] = 1
    """the expert-parallel degree, which is the number of owners: a divisor of the shard ranks, or `all`"""
    owners: Literal["balanced"] | Edges | dict[Count, Edges | Literal["local"]] | None = None
    """which experts each owner gets: see [Mixtures of experts](experts.md)"""
    tensor: Positive = 1
    """the tensor-parallel degree: how many ranks share a microbatch and split each layer. See [Many hosts](hosts.md)"""
    context: Positive = 1
    """the context-parallel degree: how many ranks share a microbatch, each with a slice of its tokens. See
    [Long rows](context.md)"""
    replicas: Positive | Literal["auto"] = 1
    """the number of copies of the sharded state, as in hybrid sharding. Their gradients are summed once per step.
    `auto` is one for each host, or for the fewest hosts that hold a copy, and is worked out at every start"""


class Checkpoints(Section):
    every_steps: Positive | None = None
    """save after every so many steps"""
    every_minutes: Limit | None = 30.0
    """also save after every so many minutes. A timed save can follow any round, even inside a window"""
    keep: Positive = 2
    """how many checkpoints to keep. Older ones are deleted after a save has succeeded"""
    keep_best: bool = False
    """also save and keep the evaluated step that is best by `best.metric`, for `ductile export --best`"""
    prune_earlier: bool = False
    """also delete checkpoints retained under an earlier, larger `keep`. Giving `keep` on the command line sets this"""
    background: bool = True
    """write checkpoints while training continues, from a copy of the rank's state in host memory"""
    resume_from: Text | None = None
    """a checkpoint or run folder to start from, if `output` has no checkpoint yet"""


class Recipe(Section):
    model: Text
    """a transformers causal language model: its name on huggingface.co, or a folder"""
    revision: Text | None = None
    """the model's branch, tag or commit on huggingface.co. A run [keeps to the commit](hub.md#revisions) that it began
    with"""
    init: Literal["pretrained", "random"] = "pretrained"
    """the starting weights. `random` initialises them from the config and the seed alone"""
    config: Settings = Field(default_factory=dict)
    """[overrides](models.md#changing-the-config) of keys in the model's config, such as `{attention_dropout: 0.1}`"""
    output: Text
    """the run folder"""
    seed: Count = 0
    """the random seed for shuffling, dropout and random weights"""
    steps: Positive | None = None
    """the number of optimizer steps. The data repeats as needed. Set this or `epochs`"""
    epochs: Positive | Annotated[Limit, Field(lt=1e12)] | None = None
    """the number of passes over the data, which may be a fraction. An epoch's last step may have fewer rows"""
    precision: Literal["auto", Precision] = "auto"
    """the dtype to compute in. `auto` is bf16 where the hardware supports it"""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """the device to train on. `auto` is CUDA if there is a GPU"""
    threads: Annotated[Positive, Field(le=1024)] | Literal["auto"] = "auto"
    """CPU threads per rank. As with `precision`, `auto` is resolved at the first start and then kept"""
    exact: bool = True
    """sum gradients in a fixed order. False lets the backend choose the order: see [What is exact](exactness.md)"""
    sums: Literal["auto", "float", "fixed"] = "auto"
    """how gradients are accumulated: in fp32, or as 64-bit integers, which give
    [the same bits on any replica count](exactness.md#fixed-sums). `auto` is `fixed` if the run starts with replicas or
    with `layout.replicas: auto`, and is then kept"""
    recompute: Annotated[bool | Literal["auto", "selective", "offload"], off_as(False)] = "auto"
    """[activation checkpointing](memory.md#recomputing-activations), which saves memory and keeps the bits. `true`
    recomputes each layer in backward. `selective` keeps the outputs of matmuls and attention, and recomputes the rest.
    `offload` is `true`, and each layer's input waits in host memory. `auto` is
    [the fastest that fits](memory.md#settings-that-find-themselves), and is worked out at every start"""
    offload: Annotated[Literal["auto", Offload], off_as("none")] = "auto"
    """what a GPU rank [keeps in host memory](memory.md#state-in-host-memory): `optimizer` for the masters, the moments
    and the gradient sums, or `all` for the weights too. `auto` is chosen together with `recompute`"""
    prefetch: bool = True
    """all-gather the next layer's weights while this one runs"""
    keep_gathered: bool | Literal["auto"] = "auto"
    """all-gather each layer once per step instead of twice per round. It is faster, but every rank then holds all the
    weights in `precision`. `auto` is on if they take at most a tenth of a rank's memory, and nothing is offloaded"""
    freeze: tuple[Text, ...] = ()
    """patterns of the parameter names not to train, such as `["*embed*"]`. These parameters are kept in `precision`"""
    tokens: TokenKeys = TokenKeys()
    data: Data
    objective: ObjectiveKeys = ObjectiveKeys()
    batch: Batch = Batch()
    optimizer: OptimizerSettings = OptimizerSettings()
    moe: Moe = Moe()
    indexer_loss: Amount = 0.0
    """the coefficient of the loss that trains [DeepSeek-V4's attention indexers](mhc.md#deepseek-v4)"""
    lora: LoraSettings | None = None
    """with this key, only adapters are trained: see [LoRA and 4-bit weights](adapters.md)"""
    quantize: Text | dict[Text, Text | None] | None = None
    """how to quantise the frozen weights: `nf4`, or a map from targets to `nf4` or `none`. It needs `lora`"""
    layout: Layout = Layout()
    checkpoint: Checkpoints = Checkpoints()
    logging: Logging = Logging()
    best: BestKeys = BestKeys()
    early_stopping: EarlyStopping | None = None
    """with this key, the run finishes once its evaluations stop improving"""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("set either `steps` or `epochs`" + (", not both" if self.steps else ""))
        return self

    @model_validator(mode="after")
    def _something_to_evaluate(self) -> Self:
        if (self.checkpoint.keep_best or self.early_stopping) and not (self.data.eval or self.data.holdout):
            key = "early_stopping" if self.early_stopping else "checkpoint.keep_best"
            raise ValueError(f"`{key}` needs evaluation data: set data.eval or data.holdout")
        return self

    def length(self, steps_an_epoch: int) -> int:
        """Return the run's length if the data does not change. A fraction of an epoch is rounded up to whole steps."""
        return self.steps or math.ceil(exactly(self.epochs or 0) * steps_an_epoch)

    def shown(self) -> Any:
        """Return the recipe as JSON data that is safe to store or print, with credentials removed from its URLs."""
        return redact_all(self.model_dump(mode="json"))
