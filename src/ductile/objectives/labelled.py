"""Objectives on labelled texts: classification and regression, with a score head."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F

from ductile.data.microbatch import Microbatch
from ductile.errors import InputError, nearest, some
from ductile.objectives.language_model import LanguageModel
from ductile.objectives.objective import Loss, Objective
from ductile.transport.device import upload


@dataclass
class Classify(Objective):
    """Cross-entropy; or for multi-label rows, the mean of each class's binary cross-entropy.

    A class's weight multiplies the weights of its rows; or for multi-label rows, the loss where the class is present.
    """

    labels: Sequence[str] | None = None
    class_weights: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.rows, self.scores, self.one_pass = "classes", True, True

    def check(self, module: Any) -> None:
        names = module.config.label2id
        for name in sorted(self.class_weights.keys() - names.keys()):
            raise InputError(
                f"objective.class_weights has {name!r}, and the classes are {some(names, 10)}.{nearest(name, names)}"
            )

    def loss(self, batch: Microbatch, model: LanguageModel) -> Loss:
        assert batch.values is not None and batch.row_weights is not None
        config, scores = model.module.config, model.scores(batch)
        by_class = torch.tensor([self.class_weights.get(name, 1.0) for name in config.label2id], dtype=torch.float64)
        if config.problem_type == "multi_label_classification":
            flags, positive = (upload(tensor.float(), model.device) for tensor in (batch.values, by_class))
            losses = F.binary_cross_entropy_with_logits(scores, flags, pos_weight=positive, reduction="none").mean(
                dim=1
            )
            right, weights = (scores > 0) == flags.bool(), batch.row_weights
            hits = {"accuracy": right.all(dim=1), "label_accuracy": right.float().mean(dim=1)}
        else:
            classes = upload(batch.values[:, 0].long(), model.device)
            losses = -scores.log_softmax(dim=1).gather(1, classes[:, None])[:, 0]
            weights = batch.row_weights * by_class[batch.values[:, 0].long()]
            hits = {"accuracy": scores.argmax(dim=1) == classes}
        plain = upload(batch.row_weights.float(), model.device)
        loss = (losses * upload(weights.float(), model.device)).sum()
        metrics = {name: ((each * plain).sum(), batch.weight) for name, each in hits.items()}
        return Loss(loss, math.fsum(weights.tolist()), metrics)


@dataclass
class Regress(Objective):
    """The mean, over a row's numbers, of the squared error; or with `huber`, of the Huber loss with that delta."""

    labels: Sequence[str] | None = None
    huber: float | None = None

    def __post_init__(self) -> None:
        self.rows, self.scores, self.one_pass = "numbers", True, True

    def loss(self, batch: Microbatch, model: LanguageModel) -> Loss:
        assert batch.values is not None and batch.row_weights is not None
        scores = model.scores(batch)
        numbers, weights = (upload(tensor.float(), model.device) for tensor in (batch.values, batch.row_weights))
        errors = scores - numbers
        losses = F.huber_loss(scores, numbers, reduction="none", delta=self.huber) if self.huber else errors.square()
        metrics = {"absolute_error": (errors.detach().abs().mean(dim=1) * weights).sum()}
        return Loss((losses.mean(dim=1) * weights).sum(), batch.weight, metrics)
