"""Naming a repository, the Hub's refusals, its rate limit, and doing without it."""

import socket
import time
from email.utils import formatdate

import huggingface_hub
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import ductile
from ductile import InputError
from ductile.hub.address import Address, split_url
from ductile.models.description import Description, find_model
from tests.data.support import jsonl, save_chat_model
from tests.support.hub import STRANGER, TOKEN

words = st.text("ab1_.-", min_size=1, max_size=5)


@given(words, st.none() | words | st.just("refs/pr/7"), st.sampled_from(["model", "dataset"]), words)
def test_an_address_survives_being_written_as_a_name_or_a_url(name, revision, kind, path):
    address = Address(f"o/{name}", revision, kind)
    assert Address.parse(str(address), kind) == address
    assert split_url(f"hf://{'datasets/' * (kind == 'dataset')}{address}/{path}/*") == (address, f"/{path}/*")


@pytest.mark.parametrize(
    ("name", "token", "reason"),
    [
        ("acme/gated", None, "is gated. Ask for access at .*/acme/gated, and then log in"),
        ("acme/gated", STRANGER, "is gated, and your account or token has no access"),
        ("acme/lama", None, "was not found on huggingface.co. Check its spelling. If it is private, log in"),
        ("acme/private", STRANGER, "was not found .* check that your token may read it"),
        ("acme/gated", "hf_expired", "refuses your token"),
        ("acme/gated@v9", None, "has no branch, tag or commit v9"),
        ("acme/gated@../../x", None, "is no branch, tag or commit"),
        ("acme/two words", None, "nor a valid name"),
    ],
)
def test_a_refusal_gives_its_reason(hub, llama, name, token, reason):
    hub.publish("acme/gated", llama, gated=True)
    hub.publish("acme/private", llama, private=True)
    with hub.client.but(token=token).active(), pytest.raises(InputError, match=reason) as caught:
        ductile.open_model(name)
    assert "Client Error" not in str(caught.value)
    with hub.client.but(token=TOKEN).active():
        assert all("config.json" in ductile.open_model(name).files for name in ("acme/gated", "acme/private"))


@pytest.mark.parametrize("source", ["hf://datasets/acme/{}/train.jsonl", "{{path: acme/{}, format: datasets}}"])
def test_gated_and_mistyped_data_give_their_reasons_too(project, hub, source):
    import datasets  # noqa: F401

    hub.publish("datasets/acme/gated", {"train.jsonl": jsonl({"input_ids": [1, 2]})}, gated=True)
    with hub.client.active():
        for name, reason in (("gated", "acme/gated.* is (a )?gated"), ("gatd", "Check its spelling")):
            with pytest.raises(InputError, match=reason):
                project.job(f"data.train={source.format(name)}")


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"RateLimit": '"api";r=0;t=55'}, [56, 56]),
        ({"Retry-After": "7", "RateLimit": '"api";r=499;t=290'}, [8, 8]),
        ({"Retry-After": "soon"}, [1, 2]),
    ],
)
def test_a_rate_limit_is_waited_out_as_the_hub_says(hub, llama, waits, headers, expected):
    hub.publish("acme/llama", llama)
    hub.refuse(429, "api/models", 2, headers)
    assert (find_model("acme/llama") / "config.json").is_file()
    assert waits == expected


def test_a_wait_may_be_a_date_and_an_endless_limit_ends_in_a_message(hub, llama, waits):
    hub.publish("acme/llama", llama)
    hub.refuse(429, times=6, headers={"Retry-After": formatdate(time.time() + 600, usegmt=True)})
    hub.refuse(429, headers={"Retry-After": "86400"})
    for _ in range(2):
        with pytest.raises(InputError, match=r"rate limit is reached\. Try again later"):
            find_model("acme/llama")
    assert waits == pytest.approx([550] * 5, abs=52)


def test_a_rate_limit_on_a_download_or_on_data_is_waited_out(project, hub, waits):
    hub.publish("datasets/acme/rows", {"a.jsonl": jsonl({"input_ids": [1, 2]})})
    hub.refuse(429, "HEAD .*safetensors")
    hub.refuse(429, "api/datasets", 3)
    assert len(project.job("data.train=hf://datasets/acme/rows").train.rows) == 1
    assert waits == [1, 2, 4]


@pytest.fixture
def closed_port():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unheard.getsockname()[1]}"


def test_a_model_that_transformers_has_cached_loads_without_the_hub(hub, tmp_path, closed_port, caplog):
    save_chat_model(tmp_path, max_position_embeddings=16)
    (tmp_path / "original").mkdir()
    (tmp_path / "original/tokenizer.model").write_text("for another library")
    (tmp_path / "original/consolidated.pth").write_text("for another library")
    hub.publish("acme/chat", tmp_path)
    transformers.AutoTokenizer.from_pretrained("acme/chat")
    transformers.AutoModelForCausalLM.from_pretrained("acme/chat")
    huggingface_hub.snapshot_download("acme/chat", allow_patterns="config.json")  # which caches the list of files
    expected, hub.requests = Description.read("", tmp_path).files.items(), []
    for client in (hub.client.but(offline=True), hub.client.but(url=closed_port)):
        with client.active():
            assert ductile.open_model("acme/chat").files.items() >= expected
            assert "An export will have only those that are cached" in caplog.text
    assert hub.requests == []
    assert ductile.open_model("acme/chat").files.items() >= expected


def test_without_the_hub_what_is_not_cached_is_named_as_such(hub, llama, closed_port):
    hub.publish("acme/llama", llama)
    with hub.client.but(url=closed_port).active(), pytest.raises(InputError, match=r"cannot be had from .*refused"):
        ductile.open_model("acme/llama")
    transformers.AutoConfig.from_pretrained("acme/llama")
    with hub.client.but(offline=True).active():
        ductile.open_model("acme/llama", random_seed=0)
        for name in ("acme/llama", "acme/other"):
            with pytest.raises(InputError, match=r"nor wholly in .* Unset HF_HUB_OFFLINE"):
                ductile.open_model(name)


def test_a_repository_with_only_pickled_weights_is_refused_without_downloading_them(hub, llama):
    hub.publish("acme/old", {"config.json": (llama / "config.json").read_bytes(), "pytorch_model.bin": "pickle"})
    with pytest.raises(InputError, match="has no safetensors weights"):
        ductile.open_model("acme/old")
    assert not [line for line in hub.requests if ".bin" in line]


@pytest.mark.slow
def test_the_real_hub_resolves_a_name_to_a_commit_that_then_loads_offline(monkeypatch):
    name = "HuggingFaceTB/SmolLM2-135M"
    files = ductile.open_model(name).files
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    commit = huggingface_hub.try_to_load_from_cache(name, "model.safetensors").split("/")[-2]
    assert ductile.open_model(f"{name}@{commit}").files == ductile.open_model(name).files == files
