import html.parser
import itertools
import json
import os
import re
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ductile import InputError
from ductile.report.chart import MAX_POINTS, thinned
from ductile.report.page import render, render_comparison
from ductile.report.run import MAX_SAMPLED_STEPS, read_run
from tests.data.support import jsonl, save_chat_model
from tests.support import tiny
from tests.support.runs import Runs

HOSTILE = "<script>document.title='run'<\\script><img src=x>&amp;\"{{7*7}}"


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, tag, key):
        return [attributes[key] for name, attributes in self.tags if name == tag and key in attributes]


@pytest.fixture(scope="module")
def run(ranks, tmp_path_factory):
    """A mixture of experts, restarted as it was, then on more ranks, then with other owners."""
    folder = tmp_path_factory.mktemp("report")
    runs = Runs(ranks, folder, tiny.save_mixture(folder / "model", "qwen3_moe"))
    common = f"data.eval={runs.data}", "logging.eval_every_steps=2"
    for world, stop, owners in ((1, 6, 1), (1, 3, 1), (2, 9, 1), (2, None, 2)):
        runs.train("run", world, *common, f"layout.expert={owners}", stop=stop)
    return (folder / "run").rename(folder / HOSTILE)


def test_the_page_has_each_curve_with_each_restart_and_change_of_layout_marked(run, command):
    assert command("report", run) == (0, f"Wrote {run}/report.html\n", "")
    page = Page((run / "report.html").read_text())
    charts = page.all("svg", "aria-label")
    for title in ("Loss", "Gradient norm", "Learning rate", "Throughput", "Expert load", "Token accuracy", "Model FL"):
        assert any(chart.startswith(title) for chart in charts)
    marks = [name for name in page.all("g", "class") if name.startswith("mark")]
    assert marks == ["mark restart", "mark change", "mark change"] * len(charts)
    assert "Restart 2, inside step 2, after microbatch 3. ranks: 1 → 2" in page.text
    assert "Restart 3, after step 3. expert owners: none → " in page.text
    assert len(page.all("td", "style")) == 2 * 5

    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    drawn = [[float(part) for part in point.split(",")] for point in page.all("polyline", "points")[0].split()]
    assert sorted(range(4), key=lambda at: -drawn[at][1]) == sorted(range(4), key=lambda at: lines[at]["loss"])
    places = [
        float(x)
        for (tag, attributes) in page.tags
        if tag == "line" and len(attributes) == 4
        for x in [attributes["x1"]]
    ]
    assert places[:3] == pytest.approx([drawn[0][0], (drawn[0][0] + drawn[1][0]) / 2, drawn[2][0]], abs=0.1)


def rows_of(source):
    """The text of each cell, by table row."""
    rows = re.findall(r"<tr>(.*?)</tr>", source, re.S)
    return [[Page(cell).text for cell in re.findall(r"<t[hd]\b.*?</t[hd]>", row, re.S)] for row in rows]


@pytest.fixture(scope="module")
def watched(ranks, tmp_path_factory):
    """Two runs with named evaluation sources, samples and an empty row. The second has another rate from step 3."""
    folder = tmp_path_factory.mktemp("watched")
    runs = Runs(ranks, folder, save_chat_model(folder / "model"), [*tiny.random_rows(12), {"text": " "}])
    sources = [
        {"path": str(tiny.write_rows(folder / f"{n}.jsonl", tiny.random_rows(2, n))), "name": f"s{n}"} for n in (1, 2)
    ]
    logging = {"eval_every_steps": 2, "samples": {"prompts": [HOSTILE], "max_new_tokens": 3}}
    common = f"data.eval={json.dumps(sources)}", f"logging={json.dumps(logging)}", "checkpoint.keep_best=true"
    runs.train("a", 1, *common, stop=12)
    shutil.copytree(folder / "a", folder / "b")
    runs.train("a", 1, *common)
    runs.train("b", 1, *common, "optimizer.lr=0.02", accept=True)
    return runs


def test_the_page_has_evaluations_samples_the_best_checkpoint_accepted_changes_and_rows_left_out(watched):
    run, lines = read_run(str(watched.folder / "b")), watched.metrics("b")
    evaluations = {0: lines[0]["initial"], 2: lines[1], 4: lines[3]}
    assert run.curves["eval_loss/s2"] == [(step, line["eval_loss/s2"]) for step, line in evaluations.items()]
    page, rows = Page(source := render(run)), rows_of(source)
    assert page.text.count("● evaluation on s1") == 2  # for the loss and the accuracy
    for step, line in evaluations.items():
        assert [f"step {step}", line["samples"][0]["answer"]] in rows
    assert page.text.count(HOSTILE) >= 1 and not {tag for tag, _ in page.tags} & {"script", "img"}
    best = min((2, 4), key=lambda step: evaluations[step]["eval_loss"])
    assert f"{evaluations[best]['eval_loss']:.4f} at step {best}" in page.text
    assert f"The best checkpoint is {watched.folder}/b/checkpoints/step-{best:08}" in page.text
    assert ["Restart 1, after step 2", "optimizer.lr was 0.01 and is now 0.02."] in rows
    assert re.search(r"Rows left out or cut\s+1 empty \(.*rows.jsonl, line 13\)", page.text)


def test_a_comparison_has_both_runs_curves_and_only_the_keys_that_differ(watched, command):
    a, b = (str(watched.folder / name) for name in "ab")
    assert command("report", a, b) == (0, f"Wrote {a}/comparison.html\n", "")
    source = (watched.folder / "a/comparison.html").read_text()
    page = Page(source)
    assert rows_of(source.partition("keys that differ")[2].partition("</table>")[0]) == [
        ["", f"● {a}", f"● {b}"],
        ["optimizer.lr", "0.01", "0.02"],
    ]
    assert ["first step with another loss", "", "4"] in rows_of(source)
    charts = page.all("svg", "aria-label")
    assert charts[:3] == ["Loss", "Loss: evaluation", "Loss: evaluation on s1"]
    assert page.all("g", "class") == ["line-0", "line-1"] * len(charts)
    assert [f"{b}, step 4", watched.metrics("b")[3]["samples"][0]["answer"]] in rows_of(source)
    assert not {tag for tag, _ in page.tags} & {"script", "img"}
    assert "is not a run folder" in command("report", a, watched.folder)[2]
    assert "at most 8 runs" in command("report", *[a] * 9)[2]


@pytest.mark.parametrize("count", [1, 8, 9, 10, 17, 1000])
def test_of_many_samples_the_first_the_last_and_evenly_spaced_ones_are_kept(tmp_path, count):
    lines = ({"step": n, "loss": 1.0, "samples": [{"prompt": "p", "answer": str(n)}]} for n in range(1, count + 1))
    (tmp_path / "metrics.jsonl").write_text(jsonl(*lines))
    steps = [step for step, _ in read_run(str(tmp_path)).samples]
    assert (steps[0], steps[-1]) == (1, count) and min(count, 5) <= len(steps) <= MAX_SAMPLED_STEPS
    assert len({after - before for before, after in itertools.pairwise(steps[:-1])}) <= 1


def assert_only_text(page):
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link", "iframe"}
    assert not {key for _, attributes in page.tags for key in attributes} & {"src", "href"}
    assert page.text.count(HOSTILE) == 4  # the title, the heading, the best checkpoint and the recipe


def test_the_page_stands_alone_and_users_text_stays_text(run):
    recipe = run / "recipe.resolved.yaml"
    recipe.write_text(f"# </pre>{HOSTILE}\n")
    assert_only_text(Page(render(read_run(str(run)))))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_finds_only_text_there_too(run, tmp_path):
    (run / "recipe.resolved.yaml").write_text(f"# </pre>{HOSTILE}\n")
    (tmp_path / "page.html").write_text(render(read_run(str(run))))
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", f"--user-data-dir={tmp_path}/profile"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    shown = subprocess.run(["chromium", *flags, "--dump-dom", tmp_path / "page.html"], capture_output=True, timeout=100)
    assert_only_text(Page(shown.stdout.decode()))


def test_a_long_run_with_gaps_and_a_half_written_line_gives_a_small_page_that_keeps_its_spike(tmp_path):
    losses = {77: None, 12_345: 9.0}
    lines = (json.dumps({"step": step, "loss": losses.get(step, 1 / step)}) + "\n" for step in range(1, 30_000))
    (tmp_path / "metrics.jsonl").write_text("".join(lines) + '{"step": 30000, "lo')
    page = Page(render(read_run(str(tmp_path))))
    heights = [float(point.split(",")[1]) for point in page.all("polyline", "points")[0].split()]
    assert len(heights) <= MAX_POINTS + 2 and heights.index(min(heights)) > 100 and "29,999" in page.text


def test_thinning_a_curve_keeps_its_spikes_its_dips_and_its_ends():
    points = [(step, {1234: 9.0, 4321: -9.0}.get(step, 1.0)) for step in range(10_000)]
    assert {(0, 1.0), (1234, 9.0), (4321, -9.0), (9999, 1.0)} <= set(thinned(points))


def test_what_is_no_run_is_refused(tmp_path, command):
    assert command("report", tmp_path)[::2] == (
        2,
        f"ductile: {tmp_path} is not a run folder: it has no metrics.jsonl\n",
    )
    assert "ends in .html" in command("report", tmp_path, "--output", tmp_path / "metrics.jsonl")[2]
    assert list(tmp_path.iterdir()) == []


values = st.none() | st.floats() | st.integers(-2, 10**20) | st.just({"0": [0, 1]}) | st.just({"0": "x"}) | st.just("x")
keys = st.sampled_from(["step", "loss", "lr", "tokens", "seconds", "expert_load", "initial", "samples", "eval_kl/a"])


@settings(max_examples=60)
@given(st.lists(st.dictionaries(keys, values, max_size=3), max_size=3))
def test_any_metrics_are_drawn_or_refused(tmp_path_factory, lines):
    folder = tmp_path_factory.getbasetemp()
    (folder / "metrics.jsonl").write_text(
        "".join(json.dumps({"step": n} | line) + "\n" for n, line in enumerate(lines))
    )
    try:
        assert not re.search(r"\b(nan|inf)\b", render(run := read_run(str(folder))) + render_comparison([run, run]))
    except InputError as error:
        assert "metrics.jsonl" in str(error)
