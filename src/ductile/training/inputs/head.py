"""Settling the score head of an objective that needs one, at a run's first start."""

from dataclasses import replace

from ductile.data.cache import open_cache
from ductile.data.corpus import find_labels
from ductile.data.source import Labels
from ductile.models.description import Description
from ductile.models.score_head import Problem, ScoreHead, classifier_class, padding_token, stored_labels
from ductile.objectives.objective import Objective
from ductile.recipe.data_keys import sources_of
from ductile.recipe.keys import Recipe
from ductile.training.inputs.data_files import select_data

_REWARD = Labels(("reward",))


def with_score_head(description: Description, recipe: Recipe, objective: Objective) -> Description:
    """Return the description with the head that the objective and the data ask for. A checkpoint's has it already."""
    if not objective.scores or ScoreHead.of(description):
        return description
    classifier_class(description)  # before the data is read, which may take long
    labels = replace(_REWARD, names=tuple(objective.labels or _REWARD.names))
    if objective.rows in ("classes", "numbers"):
        sources = [source.plain(objective.rows) for source in sources_of(recipe.data.train)]
        with open_cache(recipe.data.cache) as cache:
            labels = find_labels(
                sources, objective.labels, recipe.data.bad_rows, cache, select_data(recipe).train.__getitem__
            )
        labels = labels if objective.labels else _in_stored_order(labels, stored_labels(description))
    problem: Problem = "regression"
    if objective.rows == "classes":
        problem = "multi_label_classification" if labels.multi_label else "single_label_classification"
    return ScoreHead(labels.names, problem, padding_token(description)).attached_to(description)


def _in_stored_order(found: Labels, stored: tuple[str, ...] | None) -> Labels:
    """A model that is a classifier already keeps its outputs, if the data's labels are among their names or numbers."""
    if stored and any(set(found.names) <= set(names) for names in (stored, map(str, range(len(stored))))):
        return replace(found, names=stored)
    return found
