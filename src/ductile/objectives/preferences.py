"""Objectives on preference pairs: direct preference optimisation (DPO) and its relatives, and reward models."""

from dataclasses import dataclass
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from ductile.data.microbatch import Microbatch
from ductile.objectives.language_model import LanguageModel
from ductile.objectives.objective import Frozen, Loss, Objective
from ductile.transport.device import upload


@dataclass
class Dpo(Objective):
    """With h the log-ratio to the reference of the chosen answer, minus that of the rejected one, a pair's loss is:

    sigmoid   -log sigmoid(beta h)
    ipo       (h - 1 / (2 beta))^2, with each log-ratio divided by its answer's length
    simpo     -log sigmoid(beta h - gamma), with lengths as in ipo, and with no reference
    """

    beta: float = 0.1
    form: Literal["sigmoid", "ipo", "simpo"] = "sigmoid"
    gamma: float = 0.5
    sft_weight: float = 0.0  # of the chosen answer's mean cross-entropy
    reference: str | None = None

    def __post_init__(self) -> None:
        self.rows, self.dropout, self.one_pass = "pairs", False, self.form == "simpo"
        self.frozen = None if self.form == "simpo" else Frozen(self.reference)

    def loss(self, batch: Microbatch, model: LanguageModel) -> Loss:
        reference = model.frozen.log_probabilities(batch).sum(dim=1) if self.frozen else 0.0
        logs, lengths = model.log_probabilities(batch).sum(dim=1), upload(batch.targets.sum(dim=1), model.device)
        chosen, rejected = (logs - reference if self.form == "sigmoid" else (logs - reference) / lengths).chunk(2)
        if self.form == "ipo":
            losses = (chosen - rejected - 1 / (2 * self.beta)).square()
        else:
            losses = -F.logsigmoid(self.beta * (chosen - rejected) - (self.gamma if self.form == "simpo" else 0.0))
        if self.sft_weight:
            losses = losses - self.sft_weight * (logs / lengths).chunk(2)[0]
        return _over_pairs(batch, losses, self.beta * chosen, self.beta * rejected)


class Reward(Objective):
    """The Bradley-Terry loss, -log sigmoid(chosen score - rejected score - margin)."""

    rows, scores, dropout, one_pass = "pairs", True, False, True

    def loss(self, batch: Microbatch, model: LanguageModel) -> Loss:
        assert batch.values is not None
        chosen, rejected = model.scores(batch)[:, 0].chunk(2)
        margins = upload(batch.values[:, 0].float(), model.device)
        return _over_pairs(batch, -F.logsigmoid(chosen - rejected - margins), chosen, rejected)


def _over_pairs(batch: Microbatch, losses: Tensor, chosen: Tensor, rejected: Tensor) -> Loss:
    """A tie counts as half right, so an untrained model starts at an accuracy of 0.5."""
    assert batch.row_weights is not None
    weights, margins = upload(batch.row_weights.float(), losses.device), (chosen - rejected).detach()
    metrics = {
        "reward_accuracy": (margins.sign() + 1) / 2,
        "reward_margin": margins,
        "chosen_reward": chosen.detach(),
        "rejected_reward": rejected.detach(),
    }
    return Loss(
        (losses * weights).sum(), batch.weight, {name: (each * weights).sum() for name, each in metrics.items()}
    )
