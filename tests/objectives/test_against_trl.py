"""DPO and reward training beside TRL's trainers, from the same texts and chats."""

import json

import pytest
import torch
import transformers

import ductile
from tests.data.support import chat, save_chat_model
from tests.objectives import reference
from tests.support.toy import assert_close

pytestmark = pytest.mark.slow

STEPS, STEP_ROWS = 3, 4
# It ends an answer at its stop token. TRL also learns whatever a template writes after that, and Ductile does not.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def pairs(form):
    texts = [
        (f"Is {n} odd?", " It is" + " not" * (1 - n % 2), " Who knows" + "?" * n) for n in range(STEPS * STEP_ROWS)
    ]
    if form == "texts":
        return [{"prompt": prompt, "chosen": chosen, "rejected": rejected} for prompt, chosen, rejected in texts]
    turns = [[chat(prompt, answer.strip())["messages"] for answer in answers] for prompt, *answers in texts]
    return [{"prompt": good[:1], "chosen": good[1:], "rejected": bad[1:]} for good, bad in turns]


def train_with_trl(folder, model, name, rows, keys):
    import datasets
    import trl

    settings = {"output_dir": str(folder), "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    settings |= {"max_steps": STEPS, "per_device_train_batch_size": 2, "gradient_accumulation_steps": STEP_ROWS // 2}
    settings |= {"learning_rate": reference.OPTIMIZER["lr"], "adam_epsilon": reference.OPTIMIZER["eps"]}
    settings |= {"lr_scheduler_type": "constant", "train_sampling_strategy": "sequential", "pad_to_multiple_of": None}
    settings |= {"logging_steps": 1, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    given = {
        "train_dataset": datasets.Dataset.from_list(rows),
        "processing_class": transformers.AutoTokenizer.from_pretrained(model),
    }
    if name == "reward":
        trainer = trl.RewardTrainer(reference.classifier(model, 1), trl.RewardConfig(**settings), **given)
    else:
        policy = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        config = trl.DPOConfig(**settings, beta=keys["beta"], loss_type=[keys["loss"]])
        trainer = trl.DPOTrainer(policy, None, config, **given)
    trainer.train()
    return trainer.state.log_history[:STEPS], dict(trainer.model.named_parameters())


@pytest.mark.parametrize(
    ("name", "form", "keys"),
    [
        ("dpo", "texts", {"beta": 0.1, "loss": "sigmoid"}),
        ("dpo", "chats", {"beta": 0.1, "loss": "sigmoid"}),
        ("dpo", "texts", {"beta": 0.4, "loss": "ipo"}),
        ("reward", "texts", {}),
        ("reward", "chats", {}),
    ],
)
def test_losses_margins_and_weights_equal_trls(tmp_path, name, form, keys):
    model, rows = save_chat_model(tmp_path / "model", TEMPLATE), pairs(form)
    if name == "reward":
        rows = [row | {"margin": number / 10} for number, row in enumerate(rows)]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = {"model": model, "output": tmp_path / "run", "steps": STEPS, "precision": "fp32", "device": "cpu"}
    recipe |= {"objective": {"name": name, **keys}, "data": {"train": tmp_path / "pairs.jsonl", "shuffle": False}}
    ductile.train(recipe | {"batch": {"step_rows": STEP_ROWS}, "optimizer": reference.OPTIMIZER | {"weight_decay": 0}})
    ours = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]

    theirs, weights = train_with_trl(tmp_path / "trl", model, name, rows, keys)
    compared = {"loss": "loss", "grad_norm": "grad_norm"}
    if keys.get("loss") != "ipo":  # for which TRL logs rewards that are not divided by the lengths
        compared["reward_margin"] = "margin" if name == "reward" else "rewards/margins"
    for mine, other in compared.items():
        assert [line[mine] for line in ours] == pytest.approx([line[other] for line in theirs], rel=1e-4, abs=1e-5)
    checkpoint = ductile.Checkpoint(tmp_path / "run")
    assert_close({key: checkpoint.tensor(f"weights/{key}") for key in weights}, weights, 1e-4)
