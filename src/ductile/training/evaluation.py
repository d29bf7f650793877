"""Evaluating a model: the objective's loss and metrics over each evaluation row once, and answers to sample prompts."""

from collections.abc import Callable
from typing import Any

from ductile.data.rows import Rows
from ductile.models.forward import evaluating
from ductile.models.generation import Sampling, generate
from ductile.parallel.model import ShardedModel
from ductile.run.resume import Position
from ductile.state.window_record import Totals
from ductile.training.job import Job
from ductile.training.rounds import Rounds
from ductile.training.watchdog import Guard


class _CutShort(Exception):
    pass


class Evaluator:
    def __init__(self, job: Job, model: ShardedModel, rounds: Rounds, guard: Guard) -> None:
        self._job, self._model, self._rounds, self._guard = job, model, rounds, guard

    def due(self, position: Position) -> bool:
        """Whether the step that `position` has finished is one to evaluate."""
        job, logging, step = self._job, self._job.recipe.logging, position.step
        if not (job.evaluation or job.prompts):
            return False
        if not step:
            return logging.eval_at_start
        by_epoch = job.recipe.epochs is not None if logging.eval_every_epoch is None else logging.eval_every_epoch
        epoch_ends = by_epoch and position.row > 0 and position.row % job.order.rows == 0 and not position.complete
        return (
            step == job.about.steps
            or epoch_ends
            or bool(logging.eval_every_steps and step % logging.eval_every_steps == 0)
        )

    def run(self, must_stop: Callable[[], bool]) -> dict[str, Any] | None:
        """Collective, as `must_stop` is. Return the metrics, or None if `must_stop` cut the evaluation short."""

        def between_rounds() -> None:
            with self._guard.timing():  # which also gives the next round of an enclosing block its full time
                if must_stop():
                    raise _CutShort

        try:
            with self._guard.timing(), evaluating(self._model.module), self._model.rounds.fixed_weights():
                return self._losses(between_rounds) | self._samples(between_rounds)
        except _CutShort:
            return None

    def _losses(self, between_rounds: Callable[[], None]) -> dict[str, Any]:
        by_source = {name: self._totals(rows, between_rounds) for name, rows in self._job.evaluation.items()}
        suffixed = {"": sum(by_source.values(), Totals())} if by_source else {}
        suffixed |= {f"/{name}": totals for name, totals in by_source.items() if name}
        return {
            f"eval_{metric}{suffix}": mean
            for suffix, totals in suffixed.items()
            for metric, mean in {"loss": totals.mean_loss, **totals.means}.items()
        }

    def _totals(self, data: Rows, between_rounds: Callable[[], None]) -> Totals:
        totals, count, size = Totals(), len(data.rows), self._job.order.micro_rows
        starts, ranks = range(0, count, size), self._model.grid.data_ranks
        for first in range(0, len(starts), ranks):
            between_rounds()
            microbatches = [range(start, min(start + size, count)) for start in starts[first : first + ranks]]
            totals = sum(self._rounds.evaluate(data.rows, microbatches), totals)  # Keeps the bits: in the rows' order.
        return totals

    def _samples(self, between_rounds: Callable[[], None]) -> dict[str, Any]:
        recipe, prompts = self._job.recipe, self._job.prompts
        if prompts is None or (keys := recipe.logging.samples) is None:
            return {}
        sampling = Sampling(keys.max_new_tokens, keys.temperature, seed=recipe.seed)
        answers = generate(self._model, prompts.ids, sampling, stop_ids=prompts.stop_ids, between_tokens=between_rounds)
        texts = [prompts.tokenizer.decode(answer, clean_up_tokenization_spaces=False) for answer in answers]
        return {
            "samples": [{"prompt": prompt, "answer": text} for prompt, text in zip(prompts.shown, texts, strict=True)]
        }
