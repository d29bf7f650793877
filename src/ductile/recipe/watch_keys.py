"""The recipe's keys for watching a run: logs, evaluation, samples, and choosing its best step."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, model_validator

from ductile.recipe.values import Amount, Limit, Positive, Section, Text

_SIGNS = dict.fromkeys(("loss", "error", "kl", "entropy", "perplexity"), -1)
_SIGNS |= dict.fromkeys(("accuracy", "margin", "reward"), 1)


class Samples(Section):
    prompts: Annotated[tuple[Text | tuple[dict[Text, JsonValue], ...], ...], Field(min_length=1, max_length=256)]
    """each is a text or a list of messages. If the run trains on chats, a text is a user's message"""
    max_new_tokens: Annotated[Positive, Field(le=1 << 16)] = 64
    """the most tokens in an answer"""
    temperature: Amount = 0.0
    """0 takes the most likely token. Otherwise tokens are drawn from `seed` and the prompt's number"""

    @model_validator(mode="before")
    @classmethod
    def _prompts_alone(cls, value: Any) -> Any:
        value = [value] if isinstance(value, str) else value
        return {"prompts": value} if isinstance(value, list | tuple) else value


class Logging(Section):
    every_steps: Positive = 1
    """how often to print metrics and send them to TensorBoard and W&B. `metrics.jsonl` has every step"""
    eval_every_steps: Positive | None = None
    """evaluate after every so many steps, as well as at the last step"""
    eval_at_start: bool = True
    """also evaluate before the first step"""
    eval_every_epoch: bool | None = None
    """also evaluate at each epoch's end. Null does so if the run's length is given in `epochs`"""
    samples: Samples | None = None
    """a list of prompts to answer at each evaluation, or the keys below"""
    peak_tflops: Limit | None = None
    """one rank's peak TFLOP/s, for MFU. Null takes a known GPU's data sheet, or else times a matmul"""
    tensorboard: Text | None = None
    """a folder for TensorBoard's files: see [Watching a run](report.md)"""
    wandb: Text | None = None
    """a Weights & Biases project"""
    run_name: Text | None = None
    """the run's name in W&B. Null is `output`"""


class BestKeys(Section):
    metric: Text = "eval_loss"
    """the evaluation metric that `checkpoint.keep_best` and `early_stopping` go by"""
    goal: Literal["auto", "min", "max"] = "auto"
    """`auto` is `min` for a loss, error, KL, entropy or perplexity, and `max` for an accuracy, margin or reward"""

    @property
    def known_sign(self) -> int | None:
        """`sign`, if the goal or the metric's name gives it. The name's last telling word counts."""
        if self.goal != "auto":
            return 1 if self.goal == "max" else -1
        words = re.findall("[a-z]+", self.metric.partition("/")[0].lower())
        return next((_SIGNS[word] for word in reversed(words) if word in _SIGNS), None)

    @property
    def sign(self) -> int:
        """1 if higher values are better, and otherwise -1."""
        return self.known_sign or -1


class EarlyStopping(Section):
    patience: Positive
    """finish after this many evaluations in a row without an improvement in `best.metric`"""
    min_delta: Amount = 0.0
    """a change of at most this much is no improvement"""
