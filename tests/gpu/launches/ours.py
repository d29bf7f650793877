"""Counting Ductile's side, in the trainer that `ductile train` runs."""

import random
import tempfile
from contextlib import nullcontext
from pathlib import Path

from ductile.recipe.parser import read_recipe
from ductile.run.folder import RunFolder
from ductile.training.callbacks.reporter import Reporter
from ductile.training.job import Request
from ductile.training.prepare import prepare
from ductile.training.stop import Stop
from ductile.training.trainer import Trainer
from ductile.training.watchdog import Guard
from tests.gpu import simulated
from tests.gpu.launches.jobs import RANKS, TOKENS, VOCABULARY, Measured
from tests.support import tiny


def measure(config, *settings, tokens=TOKENS, skipping=True):
    """With the default recipe but for `settings`: bf16 with fp32 masters, AdamW, and a clip of 1.0."""
    with tempfile.TemporaryDirectory() as name, simulated.first_of(RANKS) as group:
        recipe = _write_recipe(Path(name), config, settings, tokens)
        job, stop = prepare(Request(recipe), RANKS, group.device), Stop(group, [], None)
        with RunFolder(recipe.output, job="launches") as folder:
            folder.try_to_claim(patient=False)
            folder.begin(job.recipe, 0, {})
            trainer = Trainer(job, group, folder, Reporter(), Guard())
            faults = [fault for fault in trainer.model.kernels.values() if fault]
            assert not faults, faults
            with simulated.only_counting() if skipping else nullcontext():
                for _ in ("warm up", "count"):
                    with simulated.counting() as microbatch:
                        trainer._round(job.order.rest_of_window(trainer.position.row))
                    with simulated.counting() as step:
                        trainer._step(stop)
    return Measured(microbatch, step)


def _write_recipe(folder, config, settings, tokens):
    config.save_pretrained(folder / "model")
    documents, generator = 4 if "data.pack=true" in settings else 1, random.Random(0)
    rows = [{"input_ids": generator.choices(range(VOCABULARY), k=tokens // documents)} for _ in range(64)]
    (folder / "recipe.yaml").write_text(
        f"model: {folder / 'model'}\ninit: random\noutput: {folder / 'run'}\nsteps: 3\nthreads: 1\n"
        f"data: {{train: {tiny.write_rows(folder / 'rows.jsonl', rows)}, cache: {folder}, max_length: {tokens}}}\n"
        f"batch: {{step_rows: {RANKS}}}\n"
    )
    return read_recipe(folder / "recipe.yaml", settings)
