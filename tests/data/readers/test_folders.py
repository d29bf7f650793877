"""Which files of a folder or a pattern are trained on."""

import fsspec
import pytest

from ductile import InputError
from ductile.data.readers.selection import select_files
from tests.data.support import tokenizer


def texts(rows):
    return [tokenizer().decode(row.input_ids, skip_special_tokens=True) for row in rows.rows]


@pytest.fixture(params=["", "memory://"])
def select(request, tmp_path):
    """The names of the files for training and for evaluation, on disk or at a URL."""
    root = f"{request.param}{tmp_path}/test-project"

    def run(names, train, evaluation=(), others=()):
        for name in names.split():
            with fsspec.open(f"{root}/{name}", "wb", auto_mkdir=True) as file:
                file.write(b"{}")
        found = select_files(*([f"{root}/{path}" for path in paths] for paths in (train, evaluation, others)), "marker")
        return tuple(
            " ".join(file.name.partition("test-project/")[2] for files, _ in role.values() for file in files)
            for role in (found.train, found.evaluation)
        )

    return run


@pytest.mark.parametrize(
    ("names", "path", "expected"),
    [
        ("train.jsonl validation.jsonl test.jsonl", "", "train.jsonl"),
        ("a.csv a_val.csv aTest.csv DEV.csv eval2.csv contest.csv latest.csv", "", "a.csv contest.csv latest.csv"),
        (
            "d/train-00000-of-00001.parquet d/test-00000-of-00001.parquet",
            "**/*.parquet",
            "d/train-00000-of-00001.parquet",
        ),
        ("train/unit-test.jsonl valid/0.jsonl test/train.jsonl", "", "train/unit-test.jsonl"),
        ("wiki.train.txt wiki.valid.txt", "", "wiki.train.txt"),
        ("blood-test.txt test.txt", "", "blood-test.txt"),
        ("test/0.jsonl test/1.jsonl", "test", "test/0.jsonl test/1.jsonl"),
        ("test-0.jsonl test-1.jsonl train.jsonl", "test-*.jsonl", "test-0.jsonl test-1.jsonl"),
        ("test.jsonl", "test.jsonl", "test.jsonl"),
        ("a.jsonl older/marker older/metrics.jsonl", "", "a.jsonl"),
    ],
)
def test_validation_and_test_files_are_not_trained_on_unless_they_are_asked_for(select, names, path, expected):
    assert select(names, [path]) == (expected, "")


@pytest.mark.parametrize(
    ("train", "evaluation", "expected"),
    [
        ("", "held/b.jsonl", ("a.jsonl", "held/b.jsonl")),
        ("**/*.jsonl", "held", ("a.jsonl", "held/b.jsonl")),
        ("", "", ("a.jsonl held/b.jsonl", "val.jsonl")),
        ("a.jsonl", "", ("a.jsonl", "held/b.jsonl val.jsonl")),
        ("held", "held", ("held/b.jsonl", "held/b.jsonl")),
        ("a.jsonl", "a.jsonl", ("a.jsonl", "a.jsonl")),
    ],
)
def test_no_file_is_in_both_parts_unless_both_name_it(select, train, evaluation, expected):
    assert select("a.jsonl held/b.jsonl val.jsonl", [train], [evaluation]) == expected


def test_a_folder_with_nothing_left_is_refused(select):
    with pytest.raises(InputError, match=r"no file to be trained on, since by name .*test\.jsonl. Name the files"):
        select("test.jsonl", [""])


def test_data_may_lie_inside_the_output(select):
    assert select("run/data/a.jsonl", ["run/data"], others=["run"]) == ("run/data/a.jsonl", "")


@pytest.mark.parametrize(("train", "output"), [(".", "out"), ("'**/*.json*'", "./out/"), (".", ".")])
def test_a_run_resumes_from_a_folder_that_holds_its_output_its_cache_and_its_evaluation_data(project, train, output):
    for name in ("a", "held", "test"):
        project.write(f"{name}.jsonl", {"text": name})
    (project.folder / ".link").symlink_to(project.folder)
    settings = f"data={{train: {train}, eval: .link/held.jsonl, cache: cache}}", f"output={output}"
    said = project.train(*settings)
    assert "Not trained on, since they are in data.eval" in said and "for validation or tests" in said
    job = project.job(*settings, "steps=2")
    assert (texts(job.train), texts(job.evaluation[""]), job.position.step) == (["a"], ["held"], 1)


def test_a_readme_is_no_data_and_rows_of_a_like_name_are(select):
    for path in ("", "*"):
        assert select("README.md LICENSE license-plates.csv", [path]) == ("license-plates.csv", "")


def test_a_data_set_is_evaluated_on_its_held_out_split_and_never_trained_on_the_runs_files(project, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", project.folder / "theirs")
    for name in ("splits/train", "splits/test", "plain/a", "plain/held"):
        project.write(f"{name}.jsonl", {"text": name})
    job = project.job(*(f"data.{role}={{path: splits, format: datasets}}" for role in ("train", "eval")))
    assert (texts(job.train), texts(job.evaluation[""])) == (["splits/train"], ["splits/test"])
    with pytest.raises(InputError, match=r"takes \S*held\.jsonl for training data"):
        project.job("data.train={path: plain, format: datasets}", "data.eval=plain/held.jsonl")
