import contextlib
import datetime
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ductile import InputError
from ductile.data.chat.messages import MAX_MESSAGES
from ductile.data.encode import Encoder, Vocabulary
from ductile.data.fields import shape_of
from ductile.data.source import Settings, Source
from tests.data.chat.families import FAMILIES
from tests.data.readers.files import parquet, table
from tests.data.support import TURNS, VOCABULARY, chat, jsonl, shown, tokenizer

ASKED = "<s><turn>user\nq<end>\n<turn>assistant\n"


def test_the_targets_are_the_answers_and_their_end_tokens(read):
    row = chat("q", "a", "a", "b")
    corpus = read(jsonl(row))
    assert shown(corpus) == [f"{ASKED}⟦a<end>⟧\n<turn>user\na<end>\n<turn>assistant\n⟦b<end>⟧\n"]
    assert corpus.rows[0].input_ids.tolist() == tokenizer().apply_chat_template(row["messages"])["input_ids"]
    assert corpus.rows[0].input_ids.tolist().count(tokenizer().bos_token_id) == 1


LOOP = "{% for m in messages %}"
TEMPLATES = {
    "the end token is the padding, and ends the prompts too": (
        TURNS.replace("<end>", "</s>"),
        "<s><turn>user\nq </s>\n<turn>assistant\n⟦yes</s>⟧\n<turn>user\nr</s>\n<turn>assistant\n⟦no</s>⟧\n",
    ),
    "it trims, and the answer's first token begins in the prompt": (
        LOOP + "{% if m.role == 'user' %}[Q] {{ m.content | trim }} [A] {% else %}{{ m.content }}</s>{% endif %}"
        "{% endfor %}",
        "[Q] q [A]⟦ yes</s>⟧[Q] r [A] ⟦no</s>⟧",
    ),
    "only the last answer thinks, so a shorter chat does not begin a longer one": (
        LOOP + "<turn>{{ m.role }}:{% if loop.last and m.role == 'assistant' %}(){% endif %}{{ m.content }}<end>"
        "{% endfor %}{% if add_generation_prompt %}<turn>assistant:{% endif %}",
        "<turn>user:q <end><turn>assistant:⟦yes<end>⟧<turn>user:r<end><turn>assistant:⟦()no<end>⟧",
    ),
    "it asks with more than it writes": (
        LOOP + "<turn>{{ m.role }}:{{ m.content }}<end>"
        "{% endfor %}{% if add_generation_prompt %}<turn>assistant:(think){% endif %}",
        "<turn>user:q <end><turn>assistant:⟦yes<end>⟧<turn>user:r<end><turn>assistant:⟦no<end>⟧",
    ),
    "only the last answer ends in a token that stops generation": (
        LOOP + "<turn>{{ m.role }}:{{ m.content }}{{ '</s>' if loop.last and m.role != 'user' else '<end>' }}"
        "{% endfor %}{% if add_generation_prompt %}<turn>assistant:{% endif %}",
        "<turn>user:q <end><turn>assistant:⟦yes</s>⟧",
        "<turn>user:q <end><turn>assistant:yes<end><turn>user:r<end><turn>assistant:⟦no</s>⟧",
    ),
    "it always asks": (
        LOOP + "<turn>{{ m.role }}:{{ m.content }}<end>{% endfor %}<turn>assistant:",
        "<turn>user:q <end><turn>assistant:⟦yes<end>⟧<turn>user:r<end><turn>assistant:⟦no<end>⟧<turn>assistant:",
    ),
    "it cannot ask, and has no end token": (
        LOOP + "{{ m.role }}={{ m.content }}\n\n{% endfor %}",
        "user=q \n\nassistant=⟦yes</s>⟧",
        "user=q \n\nassistant=yes\n\nuser=r\n\nassistant=⟦no</s>⟧",
    ),
    "it marks its answers itself, and writes today's date": (
        "{{ strftime_now('%d %b %Y') }}" + LOOP + "<turn>{% if m.role == 'user' %}{{ m.content }}{% else %}"
        "{% generation %}{{ m.content }}<end>{% endgeneration %}{% endif %}{% endfor %}",
        "01 Jan 2025<turn>q <turn>⟦yes<end>⟧<turn>r<turn>⟦no<end>⟧",
    ),
}


@pytest.mark.parametrize("kind", TEMPLATES)
def test_answers_are_found_in_a_template_where(read, kind):
    template, *expected = TEMPLATES[kind]
    assert shown(read(jsonl(chat("q ", "yes", "r", "no")), template=template)) == expected


def test_a_prompt_whose_tokens_do_not_begin_the_rows_is_masked_by_offsets(read):
    corpus = read(jsonl({"prompt": "Say: ", "completion": "yes"}, {"prompt": "<s>a", "completion": "b</s>"}))
    assert shown(corpus) == ["<s>Say:⟦ yes</s>⟧", "<s>a⟦b</s>⟧"]
    assert corpus.rows[0].input_ids.tolist()[:-1] == tokenizer()("Say: yes")["input_ids"]


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "7"}]},
        {"Messages": [{"Role": "User", "Content": "q"}, {"role": "ASSISTANT", "content": 7, "weight": None}]},
        {"messages": json.dumps(chat("q", "7")["messages"]), "tools": "", "system": None},
        chat([{"type": "text", "text": "q"}], [{"type": "text", "text": "7"}], tools=[]),
        {"instruction": "q", "output": "7"},
        {"instruction": "q", "input": None, "output": 7},
        {"instruction": "q", "input": float("nan"), "output": "7"},
        {"Instruction": "q", "INPUT": "", "Output": "7", "id": 3},
        {"instruction": "", "input": "q", "output": "7"},
        {"question": "q", "answer": "7"},
        {"prompt": chat("q")["messages"], "completion": [{"role": "assistant", "content": "7"}]},
    ],
    ids=str,
)
def test_every_way_to_write_a_chat_gives_the_same_tokens(read, row):
    assert shown(read(jsonl(row))) == [f"{ASKED}⟦7<end>⟧\n"]


def test_alpaca_has_an_input_a_system_message_and_a_history(read):
    row = {"system": "s", "history": [["h", "i"]], "instruction": "q", "input": "x", "output": "a"}
    same = {"messages": [{"role": "system", "content": "s"}, *chat("h", "i", "q\n\nx", "a")["messages"]]}
    assert read(jsonl(row)).summary.fingerprint == read(jsonl(same)).summary.fingerprint


def test_a_row_of_two_shapes_is_text_with_a_note_unless_the_recipe_chooses(read):
    row = jsonl({"instruction": "q", "output": "a", "text": "qa"})
    assert shown(read(row)) == ["<s>⟦qa</s>⟧"] and "`shape: alpaca`" in "".join(read(row).summary.notes)
    assert shown(read(row, shape="alpaca")) == [f"{ASKED}⟦a<end>⟧\n"]
    assert shown(read(row, columns={"output": "text"})) == [f"{ASKED}⟦qa<end>⟧\n"]


def test_a_misspelt_column_does_not_pass_unnoticed(read):
    rows = jsonl({"instrucion": "q", "input": "x", "output": "a"}, {"instrucion": "q", "input": "", "output": "a"})
    summary = read(rows).summary
    assert (summary.unread, [*summary.drop_lines(["a"])]) == (["instrucion"], ["1 with no instruction (a, line 2)"])
    with pytest.raises(InputError, match="has no column `instruct`, which `columns` gives for the `instruction`"):
        read(rows, columns={"instruction": "instruct"})


def weighted(*weights):
    row = chat(*"qa" * len(weights))
    for message, weight in zip(row["messages"][1::2], weights, strict=True):
        message["weight"] = weight
    return row


def test_an_answer_of_weight_0_is_not_trained_even_when_prompts_are(read):
    again = "\n<turn>user\nq<end>\n<turn>assistant\n"
    assert shown(read(jsonl(weighted(0, 0.5) | {"weight": 4}))) == [f"{ASKED}a<end>{again}⟦a<end>⟧x2 \n"]
    assert shown(read(jsonl(weighted(0, 1)), train_prompts=True)) == [f"<s>⟦{ASKED[3:]}⟧a<end>⟦{again}a<end>\n⟧"]


def test_a_question_of_weight_0_is_not_trained_when_prompts_are(read):
    row = {"messages": [{"role": "user", "content": "q", "weight": 0}, {"role": "assistant", "content": "a"}]}
    assert shown(read(jsonl(row), train_prompts=True)) == ["<s>⟦<turn>user\n⟧q⟦<end>\n<turn>assistant\na<end>\n⟧"]


def test_a_date_that_parquet_made_of_an_argument_is_refused(read):
    with pytest.raises(InputError, match="row 1: message 2: a tool call must hold only what JSON can"):
        read(parquet([with_call({"day": datetime.date(2025, 1, 2)})]), "a.parquet")


def test_answers_that_follow_each_other_or_come_first_keep_their_own_weights(read):
    row = {"messages": [{"role": "assistant", "content": "a", "weight": weight} for weight in (2, 0, 1)]}
    head = "\n<turn>assistant\n"
    assert shown(read(jsonl(row))) == [f"<s>{head[1:]}⟦a<end>⟧x2 {head}a<end>{head}⟦a<end>⟧\n"]


TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


def with_call(arguments, tools=(TOOL,)):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add", "arguments": arguments}}]}
    messages = [*chat("q")["messages"], call, {"role": "tool", "content": "3"}, {"role": "assistant", "content": "a"}]
    return {"messages": messages, "tools": tools}


@pytest.mark.parametrize(
    "template",
    [TURNS, TURNS.replace("arguments | tojson", "arguments"), TURNS.replace("arguments | tojson", "arguments + ''")],
    ids=["encodes", "prints", "joins"],
)
def test_tool_calls_as_objects_or_as_strings_are_encoded_once(read, template):
    turns = [("human", "q"), ("function_call", '{"name": "add", "arguments": {"x": "é"}}'), ("observation", 3)]
    sharegpt = {
        "conversations": [{"from": role, "value": value} for role, value in (*turns, ("gpt", "a"))],
        "tools": json.dumps([TOOL["function"]]),
    }
    rows = with_call({"x": "é"}), with_call('{"x":"\\u00e9"}', json.dumps([TOOL])), sharegpt
    expected = (
        f'<s><turn>tools\n{json.dumps([TOOL])}<end>\n{ASKED[3:]}⟦add({{"x": "é"}})<end>⟧\n'
        "<turn>tool\n3<end>\n<turn>assistant\n⟦a<end>⟧\n"
    )
    assert shown(read(jsonl(*rows), template=template)) == [expected] * 3


def test_the_nulls_of_parquet_and_the_cells_of_a_table_give_the_clean_files_tokens(read):
    rows = [with_call({"x": 1}), with_call({"y": "z"}), weighted(0, 1), {"text": "t"}, {"input_ids": [1, 2]}]
    clean = read(jsonl(*rows)).summary.fingerprint
    assert read(parquet(rows), "a.parquet").summary.fingerprint == clean
    cells = [[json.dumps(row[key]) if key in row else "" for key in ("messages", "tools")] for row in rows[:3]]
    assert shown(read(table([["messages", "tools"], *cells]), "a.csv")) == shown(read(jsonl(*rows[:3])))


def test_rows_that_are_too_long_or_teach_nothing_are_counted_by_reason_with_examples(read):
    rows = jsonl(chat("q", "a"), chat("q" * 99, "a"), chat("q"), weighted(0), chat("q", " "), {"messages": []}, {})
    corpus = read(rows, "a.jsonl", max_length=40)
    assert len(corpus.rows) == 1
    assert sorted(corpus.summary.drop_lines(["a"])) == [
        "1 longer than data.max_length of 40 (a, line 2: 122 tokens)",
        "2 empty (a, line 6; a, line 7)",
        "3 with nothing to learn (a, line 3; a, line 4; a, line 5)",
    ]
    with pytest.raises(InputError, match=r"line 2: the row has 122 tokens, and data\.max_length is 40"):
        read(rows, max_length=40, long_chats="refuse")
    with pytest.raises(InputError, match=r"has no rows\. Left out: 1 longer than data\.max_length of 9"):
        read(jsonl(chat("q", "a")), max_length=9)
    long = jsonl({"prompt": "p" * 10, "completion": "abcdefgx"})
    assert shown(read(long, max_length=8, long_chats="split")) == ["ppp⟦abcde⟧", "f⟦gx</s>⟧"]


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        (chat([{"type": "image_url", "image_url": {}}], "a"), TURNS, "message 1: it has a part of type 'image_url'"),
        (chat("q", "a", images=["a.png"]), TURNS, "it has `images`"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, TURNS, "the role 'narrator' is unknown"),
        ({"messages": [{"role": "assistant", "contents": "a"}]}, TURNS, "no `content` or `value`, but 'contents'"),
        ({"messages": [{"role": "assistant", "content": "a", "train": False}]}, TURNS, "`train` would be ignored"),
        (
            {"messages": [{"role": "assistant", "content": "a", "reasoning_details": [{"text": "r"}]}]},
            TURNS,
            "'reasoning_details' would be ignored",
        ),
        (with_call("{x: 1}"), TURNS, "`arguments` is text, and is not JSON"),
        (chat(*"a" * (MAX_MESSAGES + 1)), TURNS, "limit of 10,000 messages"),
        (chat("q", "a"), None, "the model has no chat template"),
        (chat("q", "a"), "{{ raise_exception('never') }}", "chat template refuses it: never"),
        (with_call({}), LOOP + "{{ m.content }}</s>{% endfor %}", "leaves out the tool 'add'"),
        (with_call({}), TURNS.replace("m.tool_calls", "[]"), "leaves out the call of 'add'"),
        (
            chat("q", "a", system="s"),
            TURNS.replace("in messages", "in messages if m.role != 'system'"),
            "leaves out the content in the system message",
        ),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_a_chat_that_cannot_be_trained_as_it_is_written_is_refused(read, row, template, message):
    with pytest.raises(InputError, match=rf"rows\.jsonl, line 1: .*{message}"):
        read(jsonl(row), template=template)


def encoded(row):
    encoder = Encoder(Vocabulary(tokenizer, ""), Settings(512, VOCABULARY))
    shapes, fields = shape_of(row, Source(""))
    drafts = encoder.text_rows(shapes[0], fields, row) if shapes else []
    return next(encoder.encode(drafts))() if drafts else None


contents = st.lists(st.sampled_from(["a", " ", "\n", "\\n", " yes", "é", "<end>", "assistant\n"]), max_size=3).map(
    "".join
)


@given(st.lists(st.tuples(contents, contents.filter(str.strip)), min_size=1, max_size=3))
def test_whatever_the_messages_say_the_targets_are_the_answers(turns):
    row = encoded(chat(*(content for turn in turns for content in turn)))
    learned = tokenizer().decode(row.input_ids[row.labels != -100])
    assert learned == "".join(f"{answer}<end>" for _, answer in turns)


words = st.sampled_from(["role", "content", "tool_calls", "function", "name", "arguments", "type", "text", "weight"])
anything = st.recursive(
    st.none() | st.integers(-1, 2) | st.sampled_from(["user", "assistant", "tool", "text", "", "{}", "[1]"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=3),
    max_leaves=4,
)
messages = st.builds(
    lambda role, more: {"role": role, "content": "a"} | more,
    st.sampled_from(["user", "assistant", "tool", "system"]),
    st.dictionaries(words, anything, max_size=1),
)


@given(st.lists(messages, max_size=4), st.dictionaries(st.sampled_from(["tools", "system"]), anything, max_size=1))
def test_any_chat_is_read_or_refused(messages, more):
    with contextlib.suppress(ValueError):
        row = encoded({"messages": messages} | more)
        assert row is None or len(row.labels) == len(row.weights) == len(row)


THINKING = (
    LOOP + "<turn>{{ m.role }}:{% if m.role == 'assistant' %}"
    "{% if enable_thinking %}<think>{{ m.reasoning_content }}{% endif %}</think>{% endif %}{{ m.content }}<end>"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant:{{ '<think>' if enable_thinking else '</think>' }}"
    "{% endif %}"
)
REASONED = {"messages": [*chat("q")["messages"], {"role": "assistant", "content": "a", "reasoning_content": "r"}]}


def test_a_rows_template_variables_override_the_recipes(read):
    thought, on = ["<turn>user:q<end><turn>assistant:<think>⟦r</think>a<end>⟧"], {"enable_thinking": True}
    assert shown(read(jsonl(REASONED), template=THINKING, template_variables=on)) == thought
    for own in (on, json.dumps(on)):
        row = jsonl(REASONED | {"chat_template_kwargs": own})
        assert shown(read(row, template=THINKING, template_variables={"enable_thinking": False})) == thought
    with pytest.raises(InputError, match="`tokenize` cannot be a template variable"):
        read(jsonl(chat("q", "a", chat_template_kwargs={"tokenize": True})))


def test_a_variable_that_the_template_does_not_read_is_noted(read):
    notes = read(jsonl(chat("q", "a")), template_variables={"enable_thinkng": True}).summary.notes
    assert [*notes] == ["the chat template does not read `enable_thinkng` of data.template_variables"]


def test_reasoning_after_a_prompt_that_has_closed_it_is_refused_or_dropped_with_a_note(read):
    with pytest.raises(InputError, match=r"the reasoning in message 2 .*`enable_thinking: true`.*\[reasoning\]"):
        read(jsonl(REASONED), template=THINKING)
    corpus = read(jsonl(REASONED), template=THINKING, allow_dropped=("reasoning",))
    assert shown(corpus) == ["<turn>user:q<end><turn>assistant:</think>⟦a<end>⟧"]
    assert [*corpus.summary.notes] == ["data.allow_dropped lets the chat template leave out reasoning"]


@pytest.mark.parametrize("content", ["<think>\nr\n</think>\n\na", "r\n</think>\n\na"])
def test_reasoning_that_the_template_strips_or_would_open_twice_follows_the_prompt_as_written(read, content):
    stripping = FAMILIES["deepseek"].template.replace("<user>", "<turn>").replace("<bot>", "<end>")
    assert shown(read(jsonl(chat("q", content)), template=stripping)) == [
        "<s><turn>q<end><think>\n⟦r\n</think>\n\na</s>⟧"
    ]
    corpus = read(jsonl(chat("q", content)), template=THINKING, template_variables={"enable_thinking": True})
    assert shown(corpus)[0].count("think>") == 2 and shown(corpus)[0].endswith("r\n</think>\n\na<end>⟧")


def test_an_answer_that_the_template_cuts_at_words_of_its_own_is_learned_whole(read):
    template = TURNS.replace("m.content }}", "m.content.split('Finally:')[-1] }}")
    assert shown(read(jsonl(chat("q", "r Finally: a")), template=template)) == [f"{ASKED}⟦r Finally: a<end>⟧\n"]


NO_TOOLS = TURNS.replace("if tools", "if false")
TWICE = with_call({"x": 1})
TWICE["messages"][1]["tool_calls"] *= 2


@pytest.mark.parametrize(
    ("row", "template", "part", "kind"),
    [
        (TWICE, TURNS.replace("m.tool_calls", "(m.tool_calls or [])[:1]"), r"'add' \(call 2\)", "tool_calls"),
        (with_call({"x": 1}), TURNS.replace("call.function.arguments", "{}"), "an argument of", "tool_calls"),
        (with_call({}), NO_TOOLS, "the tool 'add'", "tools"),
        (with_call({}), TURNS.replace("in messages", "in messages if m.role != 'tool'"), "3 .tool", "tool_results"),
        (chat("a", "a", system="a"), TURNS.replace("in messages", "in messages[1:]"), "the system", "system"),
        (chat("long", "a"), TURNS.replace("m.content", "m.content[:20].split('n')[0]"), "1 .user", "content"),
        (REASONED, TURNS, "the reasoning", "reasoning"),
        ({"messages": [{"role": "assistant", "content": "a", "name": "Al"}]}, TURNS, "the name", "names"),
        (chat("q", "a", chat_template_kwargs={"notes": ["n"]}), TURNS, "'notes'", "variables"),
        (
            {
                "system": "t",
                "messages": [
                    {"role": "system", "content": "s"},
                    *REASONED["messages"][:1],
                    {"role": "gpt", "content": "a"},
                ],
            },
            TURNS,
            "`system`",
            "system",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_a_part_that_disappears_is_refused_though_its_words_are_elsewhere(read, row, template, part, kind):
    with pytest.raises(InputError, match=rf"line 1: .*leaves out .*{part}.*`data\.allow_dropped: \[{kind}\]`"):
        read(jsonl(row), template=template)
    assert shown(read(jsonl(row), template=template, allow_dropped=(kind,)))[-1].endswith("⟦a<end>⟧\n")


def test_a_template_may_need_tools_or_take_a_question_for_a_tools_result(read):
    needs_tools = TURNS.replace("{% if tools %}", "{% if tools | length %}")
    assert shown(read(jsonl(with_call({})), template=needs_tools)) == shown(read(jsonl(with_call({}))))
    row = chat("q", "<think>r</think>a", "<reply>t</reply>", "b")
    assert shown(read(jsonl(row), template=FAMILIES["qwen3"].template)) == [
        "<turn>user\nq<end>\n<turn>assistant\n⟦<think>\nr\n</think>\n\na<end>⟧\n"
        "<turn>user\n<reply>t</reply><end>\n<turn>assistant\n⟦<think>\n\n</think>\n\nb<end>⟧\n"
    ]


def test_typed_parts_and_the_roles_of_calls_give_the_tokens_of_the_usual_form(read):
    calls = [{"name": "add", "arguments": {"x": x}} for x in (1, 2)]
    usual = [("user", "q"), ("assistant", "a"), ("tool", "3"), ("tool", "4"), ("assistant", "b")]
    rows = [[{"role": role, "content": content} for role, content in usual]]
    rows[0][1]["tool_calls"] = calls
    by_role = [*usual[:2], *(("tool_call", json.dumps(call)) for call in calls)]
    by_role += [("tool_response", "3"), ("tool_response", "4"), usual[-1]]
    rows.append([{"role": role, "content": content} for role, content in by_role])
    rows.append([{"role": r, "content": [{"type": "text", "value": c}], "loss_weight": 1.0} for r, c in usual])
    rows[2][1]["content"] += [{"type": "tool_call", "value": json.dumps(call)} for call in calls]
    texts = shown(read(jsonl(*({"messages": messages} for messages in rows))))
    assert texts == texts[:1] * 3 and '⟦aadd({"x": 1})add({"x": 2})<end>⟧' in texts[0]
    typed = chat("q", [{"type": "reasoning", "value": "r"}, {"type": "text", "value": "a"}])
    first, second = shown(read(jsonl(typed, REASONED), template=FAMILIES["qwen3"].template))
    assert first == second


def test_a_text_that_a_template_wrote_gets_no_second_end_token(read):
    corpus = read(jsonl({"text": f"{ASKED}a<end>\n"}, {"text": "a</s>\n"}, {"text": "a<turn>"}))
    assert shown(corpus) == [f"<s>⟦{ASKED[3:]}a<end>\n⟧", "<s>⟦a</s>\n⟧", "<s>⟦a<turn></s>⟧"]
    assert corpus.summary.ends == {"<end>": 1}


def test_bad_answers_and_preference_rows_are_left_out_and_counted(read):
    good = [chat("q", "a", label=True), chat("q", "a", label="maths"), chat("q", "a", rejected="0")]
    bad = [
        chat("q", "b", label=False),
        {"prompt": "q", "completion": "b", "Label": "False"},
        {"instruction": "q", "output": "b", "kto_tag": False},
    ]
    pairs = [
        chat("q", "b", "q", chosen={"from": "gpt", "value": "c"}, rejected={"from": "gpt", "value": "d"}),
        {"prompt": "q", "chosen": "a", "rejected": "d"},
        chat("q", "b", rejected_response="d"),
    ]
    corpus = read(jsonl(*good, *bad, *pairs))
    assert shown(corpus) == [f"{ASKED}⟦a<end>⟧\n"] * 3
    assert {reason[:13]: found.count for reason, found in corpus.summary.drops.items()} == {
        "marked as bad": 3,
        "of preference": 3,
    }
    assert shown(read(jsonl(pairs[1]), columns={"completion": "chosen"})) == ["<s>q⟦a</s>⟧"]
    with pytest.raises(InputError, match=r"has no rows\. Left out: 1 of preference data"):
        read(jsonl(pairs[1]), columns={"completion": "rejected"})
    for label in (0, "No", "FALSCH"):
        with pytest.raises(InputError, match=f"`label` is {label}, which may mark a bad answer"):
            read(jsonl(chat("q", "b", label=label)))
    assert shown(read(jsonl({"text": "t", "label": 0}))) == ["<s>⟦t</s>⟧"]
    row = chat("q", "b", "q", "a")
    row["messages"][1]["label"] = False
    assert shown(read(jsonl(row)))[0].count("⟦") == 1


CALL = {"name": "add", "arguments": {"a": 1}}


@pytest.mark.parametrize(
    ("written", "clean"),
    [
        ({"content": "", "refusal": "No."}, {"content": "No."}),
        ({"content": " ", "value": "a", "text": "a"}, {"content": "a"}),
        ({"content": None, "tool_calls": [], "function_call": CALL}, {"tool_calls": [CALL]}),
        ({"role": "function_call", "content": json.dumps(CALL), "tool_calls": []}, {"tool_calls": [CALL]}),
    ],
)
def test_an_empty_key_does_not_hide_the_same_part_under_another_name(read, written, clean):
    def rows(answer):
        messages = [{"role": "user", "content": "q"}, {"role": "assistant", **answer}, *chat("r", "b")["messages"]]
        return shown(read(jsonl({"messages": messages}), template=FAMILIES["llama3"].template))

    assert rows(written) == rows(clean)
    assert "".join(rows(written)).count("⟦") == 2


def test_a_message_with_two_different_contents_is_refused(read):
    row = chat("q", "a")
    row["messages"][1]["refusal"] = "No."
    with pytest.raises(InputError, match="message 2: it has both `content` and `refusal`"):
        read(jsonl(row))
