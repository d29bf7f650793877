"""Writes docs/resized-run.svg, the README's picture: `python scripts/resized_run.py`, from the repository's root.

It trains a small mixture of experts twice in runs/resized-run: once without a stop, and once with stops inside a
step and a new rank count after each. It draws the losses only if they and the final checkpoints have the same bits.
With `--redraw` it uses the runs that are already there.
"""

import json
import math
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import ductile

PICTURE = Path("docs/resized-run.svg")
FOLDER = Path("runs/resized-run")
CALM, RESIZED = FOLDER / "calm", FOLDER / "resized"

STEPS = 120
JOBS = (4, 184), (2, 243), (3, None)
"""Each job's rank count, and how many microbatches it runs before it stops. A step has six."""

CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": 257,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "bos_token_id": 256,
    "eos_token_id": 256,
}
RECIPE = {
    "model": str(FOLDER / "model"),
    "init": "random",
    "steps": STEPS,
    "data": {"train": "examples/data/speeches-train.jsonl", "max_length": 128},
    "batch": {"step_rows": 12, "micro_rows": 2},
    "optimizer": {"name": "muon", "lr": 0.01, "schedule": "cosine", "warmup_steps": 5},
    "moe": {"balance_loss": 0.01},
    "layout": {"expert": "all"},
    "logging": {"every_steps": 20},
}

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 800, 252, 46, 784, 30, 214
# Mid-tones on no background, so that the picture reads on both light and dark pages.
GREY, COLOURS = "#787f88", ("#2f81f7", "#d9730d", "#2da44e")


def train_both() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    shutil.copytree("examples/small-v4", FOLDER / "model")  # for its byte-level tokenizer
    (FOLDER / "model/config.json").write_text(json.dumps(CONFIG))
    (FOLDER / "recipe.yaml").write_text(json.dumps(RECIPE))
    train = [sys.executable, "-m", "ductile", "train", str(FOLDER / "recipe.yaml")]
    subprocess.run([*train, f"output={CALM}"], check=True)
    for ranks, microbatches in JOBS:
        stop = [f"--stop-after-microbatches={microbatches}"] if microbatches else []
        subprocess.run([*train, f"output={RESIZED}", f"--ranks={ranks}", *stop], check=True)


def read_log(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def ranks_of(start: dict) -> str:
    count = start["layout"]["ranks"]
    return f"{count} rank{'s' if count > 1 else ''}"


def shapes(calm: list[float], resized: list[float], calm_start: dict, starts: list[dict]) -> Iterator[str]:
    """The picture's SVG elements, from each step's loss and each job's line of `events.jsonl`."""
    low, high = math.floor(2 * min(calm)) / 2 - 0.25, max(calm) + 0.1

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / len(calm), 1)

    def y(loss: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (loss - low) / (high - low), 1)

    def text(left: float, top: float, words: object, anchor: str = "start", style: str = "") -> str:
        return f'<text x="{left}" y="{top}" text-anchor="{anchor}"{style}>{words}</text>'

    def line(points: list[tuple[float, float]], style: str) -> str:
        return f'<polyline points="{" ".join(f"{a},{b}" for a, b in points)}" fill="none" {style}/>'

    def curve(losses: list[float], steps: range) -> list[tuple[float, float]]:
        return [(x(step), y(losses[step - 1])) for step in steps]

    for loss in range(math.ceil(low), math.floor(high) + 1):
        yield line([(LEFT, y(loss)), (RIGHT, y(loss))], f'stroke="{GREY}" opacity="0.2"')
        yield text(LEFT - 8, y(loss) + 4, loss, "end")
    for step in range(0, len(calm) + 1, 20):
        yield text(x(step), BOTTOM + 16, step, "middle")
    yield text(LEFT - 8, TOP - 10, "loss", "end")
    yield text((LEFT + RIGHT) / 2, HEIGHT - 5, "optimizer step", "middle")

    band = f'stroke="{GREY}" stroke-width="9" opacity="0.5"'
    yield line(curve(calm, range(1, len(calm) + 1)), band)
    for start, last, colour in zip(starts, [*(s["step"] for s in starts[1:]), len(resized)], COLOURS, strict=True):
        done = start["step"]
        edge = x(done + 0.5 * start["resumed"])
        yield line(curve(resized, range(max(done, 1), last + 1)), f'stroke="{colour}" stroke-width="2"')
        label = f"{'resumed' if start['resumed'] else 'started'} on {ranks_of(start)}"
        yield text(edge + 8, TOP - 10, label, style=f' fill="{colour}" font-weight="bold" font-size="14"')
        if start["resumed"]:
            yield line([(edge, TOP - 24), (edge, BOTTOM)], f'stroke="{GREY}" stroke-dasharray="4 3"')
            yield text(edge + 8, TOP + 8, f"after a stop inside step {done + 1}")

    key = RIGHT - 250
    yield line([(key, 112), (key + 24, 112)], band)
    yield text(key + 36, 116, f"never stopped, on {ranks_of(calm_start)}")
    for index, colour in enumerate(COLOURS):
        yield line([(key + 8 * index, 129), (key + 8 * index + 8, 129)], f'stroke="{colour}" stroke-width="2"')
    yield text(key + 36, 133, "stopped and resized: same bits")


def main() -> None:
    if sys.argv[1:] != ["--redraw"]:
        train_both()
    calm, resized = ([line["loss"] for line in read_log(run / "metrics.jsonl")] for run in (CALM, RESIZED))
    (calm_start,), starts = (read_log(run / "events.jsonl") for run in (CALM, RESIZED))
    if differences := ductile.diff(CALM, RESIZED):
        sys.exit(f"The final checkpoints differ: {differences}")
    if calm != resized or len(calm) != STEPS:
        sys.exit(f"The two runs do not have the same {STEPS} losses.")
    if not all(start["microbatches"] for start in starts[1:]):
        sys.exit("A stop fell between two steps, and the picture says that it was inside one.")
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}" '
        f'font-family="Helvetica, Arial, DejaVu Sans, sans-serif" font-size="13" fill="{GREY}" stroke-linejoin="round">'
    )
    PICTURE.write_text("\n".join([head, *shapes(calm, resized, calm_start, starts), "</svg>\n"]))
    print(f"The losses and the final checkpoints have the same bits. Wrote {PICTURE}.")


if __name__ == "__main__":
    main()
