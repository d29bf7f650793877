"""A base model that was tuned on chats must stop at the end of its answer, wherever it is loaded."""

import json

import pytest
import torch
import transformers

import ductile
from ductile import InputError
from ductile.state.schema import to_json
from tests.data.support import SPECIALS, TURNS, chat, jsonl, save_chat_model
from tests.support.runs import train_here

END, EOS = SPECIALS.index("<end>"), SPECIALS.index("</s>")
CHATS = [chat("q", "yes")]
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


@pytest.fixture
def tune(alone, tmp_path):
    """Trains, and returns the last checkpoint. The model has an older template in its tokenizer's config."""
    base = save_chat_model(tmp_path / "base", template=None)
    edit(base / "tokenizer_config.json", lambda fields: fields.update(chat_template="old"))
    (base / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')

    def train(*overrides, rows=CHATS, template=TURNS):
        (tmp_path / "rows.jsonl").write_text(jsonl(*rows))
        (tmp_path / "template.jinja").write_text(template)
        (recipe := tmp_path / "recipe.yaml").write_text(
            f"model: {base}\noutput: {tmp_path}/run\nsteps: 1\nprecision: fp32\nthreads: 1\nbatch: {{step_rows: 1}}\n"
            f"data: {{train: {tmp_path}/rows.jsonl, chat_template: {tmp_path}/template.jinja}}\n"
        )
        if isinstance(said := train_here(alone, recipe, overrides), Exception):
            raise said
        return max((tmp_path / "run" / "checkpoints").iterdir())

    return train


def edit(path, change):
    change(fields := json.loads(path.read_text()))
    path.write_text(json.dumps(fields))


def stops_of(folder):
    return (
        transformers.GenerationConfig.from_pretrained(folder).eos_token_id,
        json.loads((folder / "config.json").read_text())["eos_token_id"] if (folder / "config.json").exists() else None,
        transformers.AutoTokenizer.from_pretrained(folder).eos_token_id,
    )


def answer(folder, question, most):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    asked = tokenizer.apply_chat_template(chat(question)["messages"], add_generation_prompt=True, return_tensors="pt")
    return tokenizer.decode(model.generate(**asked, max_new_tokens=most)[0, asked["input_ids"].shape[1] :])


def test_the_export_stops_at_the_token_that_ends_its_answers_and_has_one_template(tune, tmp_path):
    tuned = ductile.export(tune("steps=30", "optimizer.lr=0.01"), tmp_path / "tuned")
    assert stops_of(tuned) == ([END, EOS], END, END)
    assert answer(tuned, "q", 9) == "yes<end>"
    assert "chat_template" not in json.loads((tuned / "tokenizer_config.json").read_text())
    assert (tuned / "chat_template.jinja").read_text() == TURNS


def test_an_adapter_and_a_merged_model_stop_there_too(tune, tmp_path):
    checkpoint = tune("lora={}")
    assert stops_of(ductile.export(checkpoint, tmp_path / "adapter")) == ([END, EOS], None, END)
    assert stops_of(ductile.export(checkpoint, tmp_path / "merged", merge=True)) == ([END, EOS], END, END)


def test_a_template_goes_on_writing_the_end_token_that_it_was_trained_with(tune, tmp_path):
    (tmp_path / "base" / "generation_config.json").unlink()
    tuned = ductile.export(tune(template=TURNS.replace("bos_token", "eos_token")), tmp_path / "tuned")
    assert stops_of(tuned) == ([END, EOS], END, END)
    text = transformers.AutoTokenizer.from_pretrained(tuned).apply_chat_template(chat("q")["messages"], tokenize=False)
    assert text == "</s><turn>user\nq<end>\n"


def test_the_tokenizers_end_token_is_that_of_plain_answers_however_many_calls_and_texts_there_are(tune, tmp_path):
    calling = chat("q")["messages"] + [{"role": "assistant", "tool_calls": [{"name": "f"}]}]
    template = TURNS.replace("<end>\n{% endfor %}", "{{ '<unk>' if m.tool_calls else '<end>' }}{% endfor %}")
    checkpoint = tune(rows=[{"messages": calling}, {"text": "t</s>"}] * 2 + CHATS, template=template)
    assert stops_of(ductile.export(checkpoint, tmp_path / "tuned")) == ([END, 0, EOS], [END, 0], END)


def test_a_model_that_was_tuned_on_texts_keeps_its_end_token(tune, tmp_path):
    assert stops_of(ductile.export(tune(rows=[{"text": "t"}]), tmp_path / "tuned")) == (EOS, EOS, EOS)


def test_an_older_checkpoint_stops_at_the_end_token_of_its_recipes_template(tune, tmp_path, monkeypatch):
    def as_released(record):
        return {key: value for key, value in to_json(record).items() if key != "answer_ends"}

    monkeypatch.setattr("ductile.run.resume.to_json", as_released)
    assert stops_of(ductile.export(tune(), tmp_path / "tuned")) == ([END, EOS], END, END)


def test_template_variables_reach_the_template_and_a_resume_notices_their_effect(tune):
    template = "{{ mood }}" + TURNS
    tune("data.template_variables={mood: a}", template=template)
    tune("steps=2", "data.template_variables={mood: a, other: 1}", "data.allow_dropped=names", template=template)
    with pytest.raises(InputError, match="are not those that the run has used"):
        tune("steps=3", "data.template_variables={mood: b}", template=template)


def test_labelled_texts_are_refused_for_a_classifiers_folder(tune, tmp_path):
    edit(
        tmp_path / "base" / "config.json",
        lambda fields: fields.update(architectures=["LlamaForSequenceClassification"]),
    )
    with pytest.raises(InputError, match=r"line 1: the model is a classifier .* ignore `sentiment`"):
        tune(rows=[{"text": "t", "sentiment": 1}])


@pytest.mark.slow
def test_smollm2_base_tuned_with_chatml_answers_and_stops(tune, tmp_path):
    question = "How many legs have three ducks?"
    settings = "model=HuggingFaceTB/SmolLM2-135M", "steps=12", "optimizer={lr: 5e-4, warmup_steps: 0}"
    checkpoint = tune(*settings, rows=[chat(question, "Six.")], template=CHATML)
    assert answer(ductile.export(checkpoint, tmp_path / "tuned"), question, 12) == "Six.<|im_end|>"


def test_a_file_that_the_export_could_not_edit_is_refused_before_training(tune, tmp_path):
    (tmp_path / "base/generation_config.json").write_text('{"eos_token_id": 2,}')
    with pytest.raises(InputError, match=r"generation_config\.json cannot be used"):
        tune()
    assert not (tmp_path / "run").exists()
