"""A tiny job for each objective."""

import json
from dataclasses import dataclass, field

from tests.objectives import reference
from tests.support import tiny
from tests.support.runs import Runs

STEP_ROWS, STEPS = 5, 3


@dataclass(frozen=True)
class Case:
    name: str
    rows: str  # "pairs", "text", or a kind of label
    keys: dict = field(default_factory=dict)
    outputs: int = 0  # of the score head

    def data(self, count=STEP_ROWS * STEPS):
        if self.rows == "text":
            return tiny.random_rows(count)
        return reference.pairs(count) if self.rows == "pairs" else reference.labelled(count, self.rows)


CASES = {
    "dpo": Case("dpo", "pairs", {"beta": 0.5}),
    "ipo": Case("dpo", "pairs", {"loss": "ipo", "beta": 0.4, "sft_weight": 0.3}),
    "simpo": Case("dpo", "pairs", {"loss": "simpo", "beta": 2.0, "gamma": 0.7}),
    "reward": Case("reward", "pairs", outputs=1),
    "classify": Case("classify", "class", {"class_weights": {"cat": 3.0}}, 3),
    "multi-label": Case("classify", "classes", {"labels": ["dog", "cat", "bird"], "class_weights": {"dog": 2.0}}, 3),
    "regress": Case("regress", "number", outputs=1),
    "huber": Case("regress", "vector", {"loss": "huber", "delta": 0.7}, 2),
    "distill": Case("distill", "text", {"temperature": 2.0, "cross_entropy": 0.25}),
    "reverse": Case("distill", "text", {"kl": "reverse"}),
}


class Job(Runs):
    """Runs of a case, in the rows' order, with seven more rows to evaluate on."""

    def __init__(self, ranks, folder, model, case, teacher=None):
        self.case, self.rows, self.held_out = case, case.data(), case.data(7)
        super().__init__(ranks, folder, model, self.rows)
        keys = {"name": case.name, **case.keys, **({"teacher": str(teacher)} if case.name == "distill" else {})}
        evaluation = tiny.write_rows(self.folder / "held-out.jsonl", self.held_out)
        recipe = {"model": str(model), "output": str(self.folder / "run"), "steps": STEPS, "objective": keys}
        recipe |= {"precision": "fp32", "device": "cpu", "threads": 1, "optimizer": reference.OPTIMIZER}
        recipe |= {"data": {"train": str(self.data), "eval": str(evaluation), "shuffle": False}}
        self.recipe.write_text(json.dumps(recipe | {"batch": {"step_rows": STEP_ROWS}}))
