import html.parser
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
from ductile.report.page import render
from ductile.report.run import read_run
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
    for title in ("Loss", "Gradient norm", "Learning rate", "Throughput", "Expert load"):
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


def assert_only_text(page):
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link", "iframe"}
    assert not {key for _, attributes in page.tags for key in attributes} & {"src", "href"}
    assert page.text.count(HOSTILE) == 3  # the title, the heading and the recipe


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
keys = st.sampled_from(["step", "loss", "lr", "tokens", "seconds", "expert_load"])


@settings(max_examples=60)
@given(st.lists(st.dictionaries(keys, values, max_size=3), max_size=3))
def test_any_metrics_are_drawn_or_refused(tmp_path_factory, lines):
    folder = tmp_path_factory.getbasetemp()
    (folder / "metrics.jsonl").write_text(
        "".join(json.dumps({"step": n} | line) + "\n" for n, line in enumerate(lines))
    )
    try:
        assert not re.search(r"\b(nan|inf)\b", render(read_run(str(folder))))
    except InputError as error:
        assert "metrics.jsonl" in str(error)
