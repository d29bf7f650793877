import json

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import ductile
from ductile.cli.plan import parse_size
from ductile.layout.grid import Grid
from tests.objectives.jobs import CASES, Job
from tests.support import tiny

WIDTHS = {"vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672}
WIDTHS |= {"num_attention_heads": 64, "num_key_value_heads": 8}
LLAMA_70B = transformers.LlamaConfig(num_hidden_layers=80, **WIDTHS)
SHALLOW = transformers.LlamaConfig(num_hidden_layers=2, **WIDTHS)
PLAIN = "recompute=false", "offload=none"


@pytest.fixture
def plan(command, tmp_path):
    def run(config, *arguments):
        config.save_pretrained(tmp_path / "model")
        recipe = tmp_path / "recipe.yaml"
        recipe.write_text(
            f"model: {tmp_path / 'model'}\noutput: {tmp_path / 'run'}\nsteps: 1\ndevice: cuda\n"
            "data: {train: absent.jsonl, max_length: 4096}\nbatch: {step_rows: 2048}\n"
        )
        return command("plan", str(recipe), "--ranks", "1024", *arguments)

    return run


def test_a_dense_70b_model_on_1024_ranks(plan):
    result = json.loads(plan(LLAMA_70B, "--json", "--memory", "80GB", "layout.replicas=2", "sums=float", *PLAIN)[1])
    n, own = result["parameters"], result["layout"]
    assert n == 70_553_706_496
    assert (own["state"], own["checkpoint"], own["pending"]) == pytest.approx((16 * n / 512, 12 * n, 8 * n))
    # Two rounds of two gathers and an exchange in bf16, but the root is gathered once; and the replicas' fp32 sums.
    received = 2 * 2 * (3 * n - 2 * 128256 * 8192) / 512
    assert (own["within_hosts"], own["between_hosts"]) == pytest.approx((7 * received, 504 * received + 4 * n / 512))
    assert own["memory"] > 80e9 and all(row["memory"] <= 80e9 for row in result["fitting"])
    assert result["auto"]["fits"] and result["auto"]["recompute"] and not own["fits"]
    seconds = [row["seconds"] for row in result["fitting"]]
    assert len(seconds) == 10 and seconds == sorted(seconds) and seconds[0] <= result["auto"]["seconds"]


def test_auto_replicas_are_the_fewest_hosts_that_hold_a_copy_with_its_fixed_sums(plan):
    result = json.loads(plan(SHALLOW, "--json", "--memory", "6GB", "layout.replicas=auto", "sums=fixed", *PLAIN)[1])
    n, own = result["parameters"], result["layout"]
    size = next(size for size in (8, 16, 32, 64, 128) if 20 * n / size <= 3e9)
    assert size > 8 and own["replicas"] == 1024 // size
    assert (own["state"], own["pending"]) == pytest.approx((20 * n / size, 8 * n * own["replicas"]))


@pytest.mark.parametrize(("layers", "billions"), [(4, 15), pytest.param(61, 671, marks=pytest.mark.slow)])
def test_deepseek_v3_on_1024_ranks(plan, layers, billions):
    config = transformers.DeepseekV3Config(num_hidden_layers=layers)
    code, out, _ = plan(config, "layout.expert=64", "--memory", "80GiB")
    assert code == 0 and f" {billions}," in out and "Layouts that fit" in out


@pytest.mark.parametrize("settings", ["optimizer.amsgrad=true", "optimizer.masters=false", "optimizer.name=muon"])
def test_the_planned_checkpoint_has_the_size_of_a_real_one(runs, command, settings):
    overrides = settings, "precision=bf16", "steps=1", "batch.step_rows=1"
    runs.train("run", 1, *overrides)
    planned = json.loads(command("plan", runs.recipe, "--ranks", 1, "--json", *overrides)[1])["layout"]
    assert planned["checkpoint"] == sum(tensor.nbytes for tensor in runs.tensors("run").values())


@pytest.fixture
def layout(plan):
    def on_eight_ranks(*overrides):
        code, out, error = plan(
            SHALLOW, "--json", "--ranks", "8", "keep_gathered=false", "batch.step_rows=8", *PLAIN, *overrides
        )
        assert code == 0, error
        return json.loads(out)["layout"]

    return on_eight_ranks


HEAD = 128256 * 8192
BODY = HEAD + 8192 + 2 * (2 * 8192 * (8192 + 1024 + 1) + 3 * 8192 * 28672)  # all of SHALLOW but its head


def test_a_score_head_takes_the_place_of_the_language_model_head(layout):
    assert layout("objective=reward")["checkpoint"] == 12 * (BODY + 8192)
    assert layout("objective={name: classify, labels: [a, b, c]}")["checkpoint"] == 12 * (BODY + 3 * 8192)
    assert layout("objective=regress")["activations"] < layout()["activations"] - 4096 * 128256


def test_a_pair_is_two_sequences_and_its_reference_a_frozen_copy(layout):
    two_rows, simpo = layout("batch={step_rows: 16, micro_rows: 2}"), layout("objective={name: dpo, loss: simpo}")
    assert simpo == two_rows
    dpo, weights = layout("objective=dpo"), 2 * (BODY + HEAD)
    assert dpo["state"] - simpo["state"] == weights / 8
    assert dpo["within_hosts"] - simpo["within_hosts"] == weights * 7 / 8
    assert (dpo["checkpoint"], dpo["activations"]) == (simpo["checkpoint"], simpo["activations"])


def test_with_lora_the_reference_costs_a_pass_and_no_memory(layout, plan):
    dpo, simpo = (layout("lora.rank=8", f"objective={{name: dpo, loss: {loss}}}") for loss in ("sigmoid", "simpo"))
    assert dpo["memory"] == simpo["memory"]
    assert dpo["within_hosts"] - simpo["within_hosts"] == pytest.approx(2 * (BODY + HEAD) * 7 / 8, rel=0.01)
    assert "no second copy" in plan(SHALLOW, "lora.rank=8", "objective=dpo")[1]


def test_a_teacher_has_its_own_shape_and_may_be_quantised(layout, plan, tmp_path):
    sizes = {"vocab_size": 128256, "hidden_size": 1024, "intermediate_size": 512, "num_hidden_layers": 3}
    transformers.MixtralConfig(num_local_experts=16, **sizes).save_pretrained(tmp_path / "teacher")
    keys = "objective.name=distill", f"objective.teacher={tmp_path / 'teacher'}"
    matrices = 3 * (16 * 3 * 1024 * 512 + 2 * 1024 * (1024 + 256))
    alone, plain, nf4 = layout(), layout(*keys), layout(*keys, "objective.quantize=nf4")
    assert plain["state"] - alone["state"] == pytest.approx(2 * (matrices + 2 * 128256 * 1024) / 8, rel=1e-3)
    assert plain["state"] - nf4["state"] == pytest.approx((2 - 0.54) * matrices / 8, rel=0.03)
    assert plain["activations"] - alone["activations"] == 2 * (128256 * 1024 + 4096 * 1024 + 4096 * 128256)
    assert "teacher is sharded too" in plan(SHALLOW, *keys, "--memory", "80GB")[1]


@pytest.mark.parametrize("overrides", [[], ["lora.rank=2"]])
def test_a_classifiers_planned_checkpoint_has_the_size_of_a_real_one(ranks, tmp_path, llama, command, overrides):
    job = Job(ranks, tmp_path, llama, CASES["classify"])
    job.train("run", 1, "steps=1", *overrides)
    planned = json.loads(command("plan", job.recipe, "--ranks", 1, "--json", *overrides)[1])["layout"]
    assert planned["checkpoint"] == sum(tensor.nbytes for tensor in job.tensors("run").values())


def test_the_step_time_follows_the_rates_and_counts_idle_ranks(layout):
    fast = "--within-rate", "1000TB/s", "--copy-rate", "1000TB"
    # Each weight but the embedding's takes 6 FLOPs a token, and each head 12 x 128 for each pair of a query and a key.
    flops = 6 * 4096 * (BODY - 5 * 8192) + 2 * 64 * 12 * 128 * 4096 * 4097 / 2
    full = layout("--tflops", "100", *fast)["seconds"]
    assert full == pytest.approx(flops / 100e12, rel=1e-3)
    assert layout("--tflops", "100", *fast, "batch.step_rows=9")["seconds"] == pytest.approx(2 * full)
    assert layout("--tflops", "100", *fast, "recompute=true")["seconds"] == pytest.approx(4 / 3 * full, rel=1e-3)
    slow = layout("--within-rate", "1GB/s")
    assert slow["seconds"] == pytest.approx(1.1 * slow["within_hosts"] / 1e9)


def test_offloading_moves_state_to_the_host_and_costs_copies(layout, plan):
    plain, optimizer, everything = (layout(f"offload={level}") for level in ("none", "optimizer", "all"))
    share = (BODY + HEAD) / 8
    assert [row["state"] / share for row in (plain, optimizer, everything)] == [16, 2, 0]
    assert [row["offloaded"] / share for row in (plain, optimizer, everything)] == [0, 16, 18]
    assert [row["staging"] / share for row in (plain, optimizer, everything)] == [12, 0, 0]
    assert 0 == plain["copies"] < optimizer["copies"] < everything["copies"]
    assert plain["seconds"] < optimizer["seconds"] < everything["seconds"]
    assert not layout("offload=all", "--host-memory", "64GB")["fits"]
    assert "is offloaded" in plan(SHALLOW, "offload=all")[1]


def test_one_long_row_a_step_is_best_shared_by_all_ranks(plan):
    keys = "--ranks", "8", "batch.step_rows=1", "data.max_length=131072"
    best = json.loads(plan(SHALLOW, "--json", "--memory", "80GB", *keys)[1])["fitting"][0]
    assert best["context"] * best["tensor"] == 8 and best["context"] > 1


def test_a_model_whose_last_layers_share_keys_is_offered_context_ranks(plan):
    layers = {
        "num_hidden_layers": 6,
        "num_kv_shared_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 3,
    }
    config = tiny.config_of("gemma4_text", global_head_dim=16, hidden_size_per_layer_input=4, **layers)
    result = json.loads(plan(config, "--json", "--ranks", "2", "--host-ranks", "1", "--memory", "80GB")[1])
    assert any(row["context"] == 2 for row in result["fitting"])


def test_what_cannot_be_is_said(plan):
    assert "No layout fits. The smallest needs" in plan(SHALLOW, "--memory", "1GB")[1]
    assert "ranks this fits" in plan(SHALLOW, "--ranks", "1", "--memory", "24GB", "--host-memory", "16GB")[1]
    for arguments, message in [
        (["layout.tensor=128"], "1, 2, 4, 8, 16, 32, 64"),
        (["layout.replicas=3"], "does not divide 1024"),
        (["--memory", "80"], "with a unit"),
        (["--host-ranks", "0"], "1 or more"),
        (["--host-memory", "0GB"], "--host-memory must be above 0"),
        (["--tflops", "0"], "--tflops must be a positive number"),
        (["--between-rate", "200Gb/s"], "--between-rate is in bytes a second"),
        (["--between-rate", "200gb/s"], "--between-rate is in bytes a second"),
        (["--between-rate", "400G"], "--between-rate is in bytes a second"),
        (["layout.context=3"], "does not divide 1024"),
    ]:
        code, _, error = plan(SHALLOW, *arguments)
        assert code == 2 and message in error


@given(st.text("0123456789.GgiBM e-", max_size=8))
def test_a_size_is_read_or_refused(text):
    try:
        assert parse_size(text) >= 0
    except ductile.InputError as error:
        assert repr(text) in str(error)
    assert (parse_size("1.5 gb"), parse_size("2MiB")) == (1.5e9, 2**21)


@given(st.integers(1, 5), st.integers(1, 4), st.integers(1, 4), st.integers(0, 30))
def test_each_microbatch_of_a_round_goes_to_its_replica_in_order(replicas, shards, tensor, done):
    grid = Grid(replicas * shards * tensor, replicas, tensor)
    turns = [grid.turn(rank, done) for rank in range(grid.ranks)]
    assert sorted(turns) == [turn for turn in range(grid.data_ranks) for _ in range(tensor)]
    for replica, ranks in enumerate(grid.runs(grid.replica_ranks)):
        own = [turns[rank] for rank in ranks]
        assert own == sorted(own) and {(done + turn) % replicas for turn in own} == {replica}


def test_a_replica_that_straddles_hosts_is_charged_for_it(plan):
    even, straddling = (
        json.loads(plan(SHALLOW, "--json", "--ranks", "24", "--host-ranks", size, "layout.replicas=4")[1])["layout"]
        for size in ("6", "8")
    )
    assert straddling["between_hosts"] > 10 * even["between_hosts"]


def test_owners_of_several_ranks_are_charged_only_for_the_experts_that_their_pieces_cut(plan):
    def on_four_ranks(experts, degree):
        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 8, "num_hidden_layers": 1}
        config = transformers.MixtralConfig(num_local_experts=experts, **sizes)
        settings = (
            f"layout.expert={degree}",
            "keep_gathered=false",
            "batch.step_rows=4",
            "device=cpu",
            "precision=bf16",
            *PLAIN,
        )
        return json.loads(plan(config, "--json", "--ranks", "4", *settings)[1])["layout"]

    assert on_four_ranks(8, 2) == on_four_ranks(8, 4) | {"expert": 2}
    # The busiest rank runs two of six experts either way. Half of one comes in two bf16 gathers, and its fp32 sums
    # go there and back.
    cut, whole, expert = on_four_ranks(6, 2), on_four_ranks(6, 4), 3 * 64 * 96
    assert cut["within_hosts"] - whole["within_hosts"] == pytest.approx(expert / 2 * (2 * 2 + 2 * 4), abs=1)
    assert cut["buffers"] - whole["buffers"] == pytest.approx(4 * (2 + 1) * expert, abs=1)
    assert cut["activations"] == whole["activations"]
    # Two experts leave two ranks idle, and the other two keep twice the rows.
    assert on_four_ranks(2, 2)["activations"] > on_four_ranks(2, 1)["activations"]


def test_no_listed_layout_leaves_a_rank_without_an_expert(plan):
    config = transformers.MixtralConfig(num_local_experts=4, num_hidden_layers=1)
    fitting = json.loads(plan(config, "--json", "--ranks", "8", "--memory", "80GB")[1])["fitting"]
    owned = [row for row in fitting if row["expert"] > 1]
    assert owned and all(row["expert"] * row["tensor"] == 8 // row["replicas"] <= 4 for row in owned)
