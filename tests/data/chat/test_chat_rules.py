"""The three rules for chats, on seeded random chats in each family's style. The reference is `apply_chat_template`."""

import datetime
import itertools
import json
import random
import re

import pytest

from ductile.data.chat.template import Template
from ductile.data.encode import Encoder, Vocabulary
from ductile.data.source import Settings
from tests.data.chat.families import FAMILIES, tokenizer_of

SEEDS = range(25)
DRESSINGS = ["{}", "{} and so on.", " {}\n", '{} "é" \\ <b>', "<b>{}", "yes\n\n{}"]
TOOL = {
    "type": "function",
    "function": {"name": "tide", "description": "X0", "parameters": {"properties": {"town": {"type": "string"}}}},
}
families = pytest.mark.parametrize("name", FAMILIES)


def words(value):
    """Every part of a random chat has a word of its own."""
    return re.findall(r"[A-Z]\d+", json.dumps(value, ensure_ascii=False))


def random_chat(name, seed, reasoning=True, lossy=False, exchanges=None):
    family, draw, numbers = FAMILIES[name], random.Random(f"{name} {seed}"), itertools.count(1)
    thinks, calls = reasoning and (family.thinks or lossy), draw.random() < 0.5
    inline = name in ("chatml", "qwen3", "deepseek", "glm", "smollm3") and draw.random() < 0.5

    def text(letter):
        return draw.choice(DRESSINGS).format(f"{letter}{next(numbers)}")

    def answer(content, **more):
        if thinks and draw.random() < 0.7:
            if inline:
                content = f"<think>\n{text('R')}\n</think>\n\n{content}"
            else:
                more |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), text("R"))
        return {"role": "assistant", "content": content, **more}

    messages = [{"role": "system", "content": text("S")}] if draw.random() < 0.4 else []
    for _ in range(exchanges or draw.randint(1, 3)):
        messages.append({"role": "user", "content": text("Q")})
        for _ in range(draw.randint(0, 2) if calls else 0):
            rich = lossy or not family.one_call
            functions = [{"name": "tide", "arguments": {"town": text("V")}} for _ in range(draw.randint(1, 1 + rich))]
            made = [{"type": "function", "function": function} for function in functions]
            messages.append(answer(text("A") if rich and draw.random() < 0.3 else "", tool_calls=made))
            messages += [{"role": "tool", "content": text("T")} for _ in made]
        messages.append(answer(text("A")))
    return {"messages": messages, "tools": [TOOL] if calls else None, "chat_template_kwargs": {"enable_thinking": True}}


def encoder_of(name, base=False, **settings):
    """A base model stops only at its tokenizer's end token."""
    tokenizer = tokenizer_of(FAMILIES[name].template)
    stops = [] if base else tokenizer.convert_tokens_to_ids(list(FAMILIES[name].stops))
    return Encoder(Vocabulary(lambda: tokenizer, "", stops), Settings(10**6, len(tokenizer), **settings))


def rows_of(encoder, chat):
    return [finish() for finish in encoder.encode(encoder.text_rows("messages", chat, chat))]


def learned(name, rows):
    """Each run of targets, with all the text before it."""
    decode, found = tokenizer_of(FAMILIES[name].template).decode, []
    for row in rows:
        start = 0
        for is_target, run in itertools.groupby(row.labels != -100):
            end = start + len(list(run))
            found += [(decode(row.input_ids[:start]), decode(row.input_ids[start:end]))] if is_target else []
            start = end
    return found


def reference(name, chat, count=None, ask=False):
    text = tokenizer_of(FAMILIES[name].template).apply_chat_template(
        chat["messages"][:count],
        chat.get("tools"),
        add_generation_prompt=ask,
        tokenize=False,
        **chat.get("chat_template_kwargs", {}),
    )
    return re.sub(r"\d\d \w{3} \d{4}", "01 Jan 2025", re.sub(r"\d{4}-\d\d-\d\d", "2025-01-01", text))


def answers_in(chat):
    return [index for index, message in enumerate(chat["messages"]) if message["role"] == "assistant"]


def assert_learned_whole(name, chat, rows):
    runs = learned(name, rows)
    assert len(runs) == len(answers_in(chat))
    for index, (context, target) in zip(answers_in(chat), runs, strict=True):
        message, prompt = chat["messages"][index], reference(name, chat, index, ask=True)
        assert sorted(words(target)) == sorted(set(words(message)))
        if "R" in "".join(words(chat)) or len(rows) > 1:
            assert context == prompt
            turn = context[-len("<think>\n") :] + target
            assert turn.count("<think>") == turn.count("</think>") <= 1
        else:
            assert re.sub(r"<think>\s*(</think>\s*)?", "", context) == re.sub(r"<think>\s*(</think>\s*)?", "", prompt)
        stops = re.findall("|".join(map(re.escape, (*FAMILIES[name].stops, "</s>"))), target)
        assert len(stops) == 1 and target.endswith(stops[0])


@families
@pytest.mark.parametrize("seeds", [SEEDS[:10], pytest.param(SEEDS[10:], marks=pytest.mark.slow)], ids=str)
def test_each_answer_is_learned_once_and_whole_after_its_generation_prompt(name, seeds):
    encoder = encoder_of(name)
    for seed in seeds:
        chat = random_chat(name, seed)
        rows = rows_of(encoder, chat)
        assert_learned_whole(name, chat, rows)
        texts = [context + target for context, target in learned(name, rows)]
        last_of_a_row = itertools.accumulate(len(learned(name, [row])) for row in rows[:-1])
        assert not any(texts[count].startswith(texts[count - 1]) for count in last_of_a_row), "a row is needless"


@families
def test_a_chat_that_loses_nothing_is_one_row_with_the_templates_tokens(name):
    encoder, whole = encoder_of(name), 0
    for seed in SEEDS:
        chat = random_chat(name, seed, reasoning=False)
        rows = rows_of(encoder, chat)
        assert_learned_whole(name, chat, rows)
        questions = sum(message["role"] == "user" for message in chat["messages"])
        loses_a_stop = name == "gpt-oss" and questions > 1
        moves = name == "mistral" and (chat["messages"][0]["role"] == "system" or (chat["tools"] and questions > 1))
        if not (loses_a_stop or moves):
            text = reference(name, chat) + "</s>" * (name == "glm")
            assert [row.input_ids.tolist() for row in rows] == [tokenizer_of(FAMILIES[name].template).encode(text)]
            whole += 1
    assert whole >= 5


@families
def test_every_part_is_written_or_the_refusal_names_the_key_that_accepts_its_loss(name):
    refusals = 0
    for seed in SEEDS[:12]:
        chat, allowed = random_chat(name, seed, lossy=True), []
        while True:
            try:
                rows = rows_of(encoder_of(name, allow_dropped=tuple(allowed)), chat)
                break
            except ValueError as error:
                (kind,) = re.findall(r"in message \d+ \(assistant\).*`data\.allow_dropped: \[(\w+)\]`", str(error))
                assert kind not in allowed
                allowed.append(kind)
        refusals += len(allowed)
        written = words([context + target for context, target in learned(name, rows)])
        kinds = {"R": "reasoning", "V": "tool_calls", "A": "content"}
        assert {kinds[word[0]] for word in set(words(chat)) - set(written)} == set(allowed)
    assert bool(refusals) == (FAMILIES[name].one_call or not FAMILIES[name].thinks)


@families
def test_a_rows_tokens_and_targets_depend_on_that_row_alone(name):
    chats = [random_chat(name, seed, reasoning=seed > 1) for seed in range(6)]
    chats[0]["messages"] = [{"role": "system", "content": "/no_think"}, *chats[0]["messages"][-1:]]
    chats[0]["messages"].insert(1, {"role": "user", "content": "Q1"})
    chats[1]["chat_template_kwargs"] = {"enable_thinking": False}

    def result(encoder, chat):
        return [(row.input_ids.tolist(), row.labels.tolist()) for row in rows_of(encoder, chat)]

    alone = [result(encoder_of(name), chat) for chat in chats]
    for order in (1, -1):
        shared = encoder_of(name)
        assert [result(shared, chat) for chat in chats[::order]] == alone[::order]


@families
def test_a_base_model_learns_each_answer_up_to_a_token_that_its_export_will_stop_at(name):
    encoder = encoder_of(name, base=True)
    for seed in SEEDS[:8]:
        chat = random_chat(name, seed)
        ends = {end for draft in encoder.text_rows("messages", chat, chat) for end in draft.ends}
        runs = learned(name, rows_of(encoder, chat))
        assert len(runs) == len(answers_in(chat)) and ends <= {*FAMILIES[name].stops, "</s>"}
        assert all(sum(map(target.count, ends)) == 1 and target.endswith(tuple(ends)) for _, target in runs)


@families
def test_with_prompts_as_targets_no_message_is_learned_twice_and_no_answer_of_weight_0(name):
    encoder = encoder_of(name, train_prompts=True)
    for seed in SEEDS[:10]:
        chat = random_chat(name, seed)
        chat["messages"].append({"role": "user", "content": "Q99"})
        unlearned = chat["messages"][random.Random(seed).choice(answers_in(chat))]
        unlearned["weight"] = 0
        targets = words([target for _, target in learned(name, rows_of(encoder, chat))])
        expected = set(words(chat["messages"])) - set(words(unlearned))
        # Mistral's style moves the system message and the tools to each new question.
        assert sorted(w for w in targets if w[0] not in "SX") == sorted(w for w in expected if w[0] != "S")


@families
def test_a_long_chat_keeps_the_rules_though_few_of_its_prompts_are_written(name):
    chat = random_chat(name, 3, reasoning=False, exchanges=14)
    assert_learned_whole(name, chat, rows_of(encoder_of(name), chat))


def test_the_work_on_a_chat_grows_with_its_length_and_one_that_needs_too_many_rows_is_refused(monkeypatch):
    written, render = [], Template.render
    monkeypatch.setattr(Template, "render", lambda self, *given: written.append(len(given[0])) or render(self, *given))

    def work(exchanges, **more):
        written.clear()
        messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a", **more}] * exchanges
        assert len(rows_of(encoder_of("deepseek"), {"messages": messages})) == 1
        return sum(written)

    assert work(200) < 13 * work(20)
    monkeypatch.setattr("ductile.data.chat.chat_rows.MAX_REPEATED_MESSAGES", 100)
    with pytest.raises(ValueError, match="over the limit of 100 messages in all"):
        work(20, reasoning_content="r")


def test_a_long_beginning_is_not_held_once_for_each_of_many_rows(monkeypatch):
    monkeypatch.setattr("ductile.data.chat.chat_rows.MAX_REPEATED_CHARACTERS", 10_000)
    exchange = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a", "reasoning_content": "r"}]
    system, encoder = {"role": "system", "content": "s" * 2000}, encoder_of("qwen3")
    assert len(rows_of(encoder, {"messages": [system, *exchange * 4]})) == 4
    with pytest.raises(ValueError, match="over the limit of 10,000 characters in all"):
        rows_of(encoder, {"messages": [system, *exchange * 8]})


def test_chatml_writes_tools_reasoning_and_calls_in_one_row_and_in_the_usual_tags():
    call = {"function": {"name": "tide", "arguments": {"town": "Ré"}}}
    messages = [
        {"role": "user", "name": "Ann", "content": "When?"},
        {"role": "assistant", "content": "", "reasoning_content": "Look it up.", "tool_calls": [call, call]},
        {"role": "tool", "content": "noon"},
        {"role": "assistant", "content": "At noon."},
    ]
    (row,) = rows_of(encoder_of("chatml"), {"messages": messages, "tools": [TOOL]})
    (question, calls), (result, answer) = learned("chatml", [row])
    written = '<tool_call>\n{"name": "tide", "arguments": {"town": "Ré"}}\n</tool_call>'
    assert question.startswith("<s><|im_start|>system\n") and f"\n{json.dumps(TOOL)}\n" in question
    assert question.endswith("<|im_start|>user name=Ann\nWhen?<|im_end|>\n<|im_start|>assistant\n")
    assert calls == f"<think>\nLook it up.\n</think>\n\n{written}\n{written}<|im_end|>"
    assert (result + answer).endswith("<|im_start|>tool\nnoon<|im_end|>\n<|im_start|>assistant\nAt noon.<|im_end|>")


def test_any_way_to_ask_for_the_date_gives_the_same_day():
    template = "{% set form = '%A %-d %B %Y, 100%% %j' %}{{ strftime_now(form) if strftime_now is defined }}"
    text = Template(tokenizer_of(template), ()).render([{"role": "user", "content": "q"}], None, {}, False)
    assert text == datetime.date(2025, 1, 1).strftime("%A %-d %B %Y, 100%% %j")
    with pytest.raises(ValueError, match="draws at random"):
        Template(tokenizer_of("{{ ['a', 'b'] | random }}"), ()).jinja(None)
