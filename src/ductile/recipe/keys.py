"""The recipe's keys, with their defaults and limits. Their docstrings become docs/recipe-keys.md."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ductile.files.dtypes import PRECISIONS
from ductile.optim.schedule import Schedule, ScheduleKind
from ductile.recipe.data_keys import Data
from ductile.recipe.values import Amount, Count, Edges, Fraction, Limit, Positive, Precision, Section, Text
from ductile.redaction import redact_all
from ductile.state.options import JORDAN, AdamW, Clip, Coefficients, Muon


def _one_or_more(value: object) -> object:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


class Batch(Section):
    step_rows: Annotated[Positive, Field(le=1 << 24)] = 8
    """rows a step, for the whole job, whatever the rank count"""
    micro_rows: Positive = 1
    """rows that a rank runs at once"""


class MuonSettings(Section):
    lr: Amount | None = None
    """null takes `optimizer.lr`"""
    weight_decay: Amount | None = None
    """null takes `optimizer.weight_decay`"""
    momentum: Fraction = 0.95
    """the share of the momentum that a step keeps"""
    nesterov: bool = True
    """use Nesterov's look-ahead"""
    form: Literal["ema", "sgd"] = "ema"
    """of the momentum. Only `sgd` takes a dampening"""
    dampening: Fraction = 0.0
    """as in SGD"""
    scaling: Literal["adamw", "shape"] = "adamw"
    """of the update: see [Optimizers](optimizers.md)"""
    steps: Positive = 5
    """of the Newton-Schulz iteration"""
    coefficients: tuple[Coefficients, ...] = (JORDAN,)
    """of that iteration"""
    dtype: Literal["fp32", "bf16"] | None = None
    """what it iterates in. Null is bf16 if `precision` is, else fp32"""
    gram: bool = False
    """iterate on the Gram matrix"""


class OptimizerSettings(Section):
    name: Literal["adamw", "muon"] = "adamw"
    """`muon` adds Muon for the hidden matrices: see [Optimizers](optimizers.md)"""
    lr: Amount = 1e-4
    """the peak learning rate"""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """of AdamW"""
    eps: Limit = 1e-8
    """of AdamW"""
    weight_decay: Amount = 0.0
    """for every parameter but those of `no_decay`"""
    no_decay: tuple[Text, ...] = ()
    """patterns of parameter names, such as `["*norm*", "*.bias"]`"""
    cautious: bool = False
    """decay an element only where the update also shrinks it"""
    amsgrad: bool = False
    """AdamW divides by the largest second moment so far"""
    masters: bool = True
    """keep weights and optimizer state in fp32. False keeps them in `precision`"""
    clip: Limit | None = 1.0
    """the limit of the global gradient norm, or null"""
    clip_value: Limit | None = None
    """a limit on each element of a gradient"""
    clip_tensor_norm: Limit | None = None
    """a limit on each tensor's gradient norm"""
    non_finite: Literal["stop", "skip"] = "stop"
    """for a window whose gradient is not finite. fp16 always skips"""
    schedule: ScheduleKind = "constant"
    """`wsd` is warm-up, stable, decay"""
    warmup_steps: Count = 0
    """step s uses lr x s / `warmup_steps`"""
    decay_steps: Count | None = None
    """the length of `wsd`'s decay. Null is a tenth of the steps"""
    final_lr_factor: Annotated[Amount, Field(le=1)] = 0.0
    """the share of `lr` that a decay heads for"""
    muon: MuonSettings = MuonSettings()
    roles: dict[Text, Literal["adamw", "muon"]] = Field(default_factory=dict)
    """a map from patterns to `muon` or `adamw`. Later patterns win"""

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
        return Schedule(self.schedule, steps, self.warmup_steps, self.decay_steps, self.final_lr_factor)

    def clip_options(self) -> Clip:
        return Clip(self.clip_value, self.clip_tensor_norm, self.clip)


class Moe(Section):
    balance_loss: Amount = 0.0
    """the strength of the balancing loss: see [Mixtures of experts](experts.md#balance)"""
    bias_rate: Amount = 0.0
    """how far a router's selection bias moves in a step"""


class LoraSettings(Section):
    rank: Annotated[Positive, Field(le=1 << 16)] = 8
    """of each adapter"""
    alpha: Limit = 16.0
    """an adapter's output is multiplied by alpha / rank"""
    dropout: Fraction = 0.0
    """on an adapter's input"""
    targets: Annotated[tuple[Text, ...], BeforeValidator(_one_or_more), Field(min_length=1)] | None = None
    """`attention`, `mlp`, `experts`, `all`, or ends of names. Null is attention and any experts"""
    rslora: bool = False
    """divide alpha by the square root of the rank instead"""
    dtype: Precision | None = None
    """what the adapters compute in. Null is `precision`"""
    adapter: Text | None = None
    """a PEFT adapter to start from"""


class Layout(Section):
    expert: Positive | Literal["all"] = 1
    """how many owners the experts have: a divisor of the shard ranks, or `all`"""
    owners: Literal["balanced"] | Edges | dict[Count, Edges | Literal["local"]] | None = None
    """which experts are whose: see [Mixtures of experts](experts.md)"""
    tensor: Positive = 1
    """how many ranks share a microbatch and split its wide layers: see [Many hosts](hosts.md)"""
    replicas: Positive = 1
    """how many copies of the state there are. Their gradients are added once a step"""


class Checkpoints(Section):
    every_steps: Positive | None = None
    """save this often"""
    every_minutes: Limit | None = 30.0
    """and this often. A timed save falls after any round"""
    keep: Positive = 2
    """older ones are deleted after a save has succeeded"""
    prune_earlier: bool = False
    """`keep` also deletes those that a larger `keep` had kept. Giving `keep` on the command line turns this on"""
    background: bool = True
    """write while training goes on, from a copy of the rank's state in host memory"""
    resume_from: Text | None = None
    """a checkpoint or run folder, to start an empty run folder from"""


class Logging(Section):
    every_steps: Positive = 1
    """how often to print, and to tell TensorBoard and W&B. `metrics.jsonl` has every step"""
    eval_every_steps: Positive | None = None
    """also evaluate this often"""
    tensorboard: Text | None = None
    """a folder for TensorBoard's files: see [Watching a run](report.md)"""
    wandb: Text | None = None
    """a Weights & Biases project"""


class Recipe(Section):
    model: Text
    """a name on huggingface.co, or a folder, of a transformers causal language model"""
    init: Literal["pretrained", "random"] = "pretrained"
    """`random` draws the weights from the config and the seed alone"""
    output: Text
    """the run folder"""
    seed: Count = 0
    """for the order of the rows, dropout and random weights"""
    steps: Positive | None = None
    """the data repeats as needed. Set this or `epochs`"""
    epochs: Positive | None = None
    """an epoch's last window may be short"""
    precision: Literal["auto", Precision] = "auto"
    """to compute in. `auto` is bf16 where the hardware has it"""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is CUDA where there is a GPU"""
    threads: Annotated[Positive, Field(le=1024)] | Literal["auto"] = "auto"
    """CPU threads a rank. Like `precision`, it is settled at the first start and kept"""
    exact: bool = True
    """false lets the backend order the sums: see [What is exact](exactness.md)"""
    recompute: bool = False
    """compute each layer's activations again in backward, to save memory"""
    prefetch: bool = True
    """gather the next layer while this one runs"""
    keep_gathered: bool | Literal["auto"] = "auto"
    """gather each layer once a step instead of twice a round. It is faster, and every rank then holds all the weights
    in `precision`. `auto` is on if they take at most a tenth of a rank's memory"""
    freeze: tuple[Text, ...] = ()
    """patterns of parameter names, such as `["*embed*"]`. Those are not trained, and are kept in `precision`"""
    data: Data
    batch: Batch = Batch()
    optimizer: OptimizerSettings = OptimizerSettings()
    moe: Moe = Moe()
    indexer_loss: Amount = 0.0
    """the factor of the loss that trains [DeepSeek-V4's attention indexers](mhc.md#deepseek-v4)"""
    lora: LoraSettings | None = None
    """with this key, only adapters are trained: see [LoRA and 4-bit weights](adapters.md)"""
    quantize: Text | dict[Text, Text | None] | None = None
    """`nf4`, or a map from targets to `nf4` or `none`. It needs `lora`"""
    layout: Layout = Layout()
    checkpoint: Checkpoints = Checkpoints()
    logging: Logging = Logging()

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("set either `steps` or `epochs`" + (", not both" if self.steps else ""))
        return self

    def shown(self) -> Any:
        """As JSON data that may be stored or shown: its URLs have no credentials."""
        return redact_all(self.model_dump(mode="json"))
