"""Knowledge distillation from a teacher's next-token distributions."""

from ductile.data.microbatch import Microbatch
from ductile.nn.distillation import Divergence
from ductile.objectives.language_model import LanguageModel
from ductile.objectives.objective import Frozen, Loss, Objective


class Distill(Objective):
    """The targets' weighted divergence from the teacher."""

    def __init__(self, teacher: Frozen, divergence: Divergence) -> None:
        self.frozen, self._divergence = teacher, divergence

    def loss(self, batch: Microbatch, model: LanguageModel) -> Loss:
        with model.frozen.own_targets(batch) as targets:
            teacher = targets.logits.copy()
        with model.own_targets(batch) as targets:
            loss, parts = self._divergence.sum(targets.logits, teacher, targets.labels, targets.weights, model.scale)
        loss, sums = targets.total(loss), targets.total((parts * targets.weights).sum(dim=1))
        return Loss(loss, batch.weight, dict(zip(("kl", "cross_entropy", "token_accuracy"), sums, strict=True)))
