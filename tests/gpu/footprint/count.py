"""Counting a job's memory in the trainer that `ductile train` runs. The count shares no arithmetic with the plan."""

import gc
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

from ductile.estimates.levels import Levels
from ductile.parallel.buckets import keeping
from ductile.planning.layouts import plan
from ductile.recipe.parser import read_recipe
from ductile.run.folder import RunFolder
from ductile.training.callbacks.reporter import Reporter
from ductile.training.inputs import frozen
from ductile.training.job import Request
from ductile.training.prepare import prepare
from ductile.training.stop import Stop
from ductile.training.trainer import Trainer
from ductile.training.watchdog import Guard
from tests.gpu import simulated
from tests.gpu.footprint.jobs import HOST_BYTES
from tests.gpu.simulated.hollow import Usage, hollow
from tests.support import tiny


@dataclass(frozen=True)
class Count:
    device: Usage
    host: Usage
    levels: str  # as the job has settled them
    planned: dict  # what `ductile plan` says


def count(job):
    """Two whole steps as rank 0, since the optimizer's state is there only after the first."""
    with tempfile.TemporaryDirectory() as folder, simulated.first_of(job.ranks) as group:
        recipe = _write_recipe(Path(folder), job)
        prepared = _without_weights(prepare(Request(recipe, room=job.room), job.ranks, group.device))
        with (
            hollow() as usages,
            mock.patch.object(frozen, "frozen_terms", lambda *_: 0),
            mock.patch.object(keeping, "total_memory", lambda _: job.memory),
        ):
            _train(prepared, group)
        levels, planned = str(Levels.of(prepared.recipe)), plan(recipe, job.ranks, None, job.memory, HOST_BYTES)
    del prepared
    gc.collect()
    return Count(*usages, levels, planned["layout"])


def _train(job, group):
    with RunFolder(job.recipe.output, job="footprint") as folder:
        folder.try_to_claim(patient=False)
        folder.begin(job.recipe, 0, {})
        Trainer(job, group, folder, Reporter(), Guard())._train(None, Stop(group, [], None))


def _without_weights(job):
    def nothing(name, span, out):
        pass

    return replace(job, weights=nothing, second=job.second and replace(job.second, weights=nothing))


def _write_recipe(folder, job):
    """The default recipe but for the job's settings. Every row has the full length."""
    job.config.save_pretrained(folder / "model")
    ids = [3 + place % 97 for place in range(job.tokens)]
    pair = {"prompt_ids": ids[:1], "chosen_ids": ids[1:], "rejected_ids": ids[:-1]}
    rows = [pair if any("dpo" in setting for setting in job.settings) else {"input_ids": ids}] * job.rows
    (folder / "recipe.yaml").write_text(
        f"model: {folder / 'model'}\ninit: random\noutput: {folder / 'run'}\nsteps: 2\ndevice: cuda\nthreads: 1\n"
        f"data: {{train: {tiny.write_rows(folder / 'rows.jsonl', rows)}, cache: {folder}, max_length: {job.tokens}}}\n"
        f"batch: {{step_rows: {job.rows}}}\nlogging: {{peak_tflops: 1}}\ncheckpoint: {{every_minutes: null}}\n"
    )
    return read_recipe(folder / "recipe.yaml", job.settings)
