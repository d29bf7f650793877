"""From a recipe's `objective` keys to the objective."""

from ductile.nn.distillation import Divergence
from ductile.objectives.causal import Causal
from ductile.objectives.distill import Distill
from ductile.objectives.labelled import Classify, Regress
from ductile.objectives.objective import Frozen, Objective
from ductile.objectives.preferences import Dpo, Reward
from ductile.recipe.objective_keys import ObjectiveKeys


def objective_of(keys: ObjectiveKeys) -> Objective:
    match keys.name:
        case "causal":
            return Causal()
        case "dpo":
            form = keys.loss if keys.loss in ("ipo", "simpo") else "sigmoid"
            return Dpo(keys.beta, form, keys.gamma, keys.sft_weight, keys.reference)
        case "reward":
            return Reward()
        case "classify":
            return Classify(keys.labels, keys.class_weights)
        case "regress":
            return Regress(keys.labels, keys.delta if keys.loss == "huber" else None)
        case "distill":
            divergence = Divergence(keys.kl == "reverse", keys.temperature, keys.cross_entropy)
            return Distill(Frozen(keys.teacher, keys.quantize), divergence)
