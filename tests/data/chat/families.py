"""Chat templates of our own writing. Each behaves as a published family does, in what matters to training."""

import functools
from dataclasses import dataclass

import tokenizers
import transformers

from ductile.data.chat.template import SHIPPED

ADDED = ["<s>", "</s>", "<turn>", "<end>", "<user>", "<bot>", "<result>", "<done>", "<call>", "<say>"]
ADDED += ["<|im_start|>", "<|im_end|>"]

_TOOLS = "{% if tools %}<turn>tools\n{{ tools | tojson }}<end>\n{% endif %}"
_CALLS = "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
_LAST_QUESTION = (
    "{% set at = namespace(question=-1) %}{% for m in messages %}"
    "{% if m.role == 'user' and not (m.content.startswith('<reply>') and m.content.endswith('</reply>')) %}"
    "{% set at.question = loop.index0 %}{% endif %}{% endfor %}"
)
_SPLIT = (
    "{% set said = m.content.split('</think>')[-1] | trim %}"
    "{% set thought = (m.reasoning_content or m.content.rpartition('</think>')[0].replace('<think>', '')) | trim %}"
)
_OTHER = "{% if m.role != 'assistant' %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% else %}"


@dataclass(frozen=True)
class Family:
    template: str
    stops: tuple[str, ...]
    thinks: bool = True  # it has a way to write reasoning
    one_call: bool = False  # it writes only an answer's first call, and no content beside it


FAMILIES = {
    "chatml": Family(SHIPPED["chatml"].read_text(), ("<|im_end|>",)),  # the one that Ductile ships
    # Reasoning only since the last question, and an empty block in a last answer without any.
    "qwen3": Family(
        _TOOLS + _LAST_QUESTION + "{% for m in messages %}" + _OTHER + _SPLIT + "<turn>assistant\n"
        "{% if loop.index0 > at.question and (thought or loop.last) %}<think>\n{{ thought }}\n</think>\n\n{% endif %}"
        "{{ said }}" + _CALLS + "<end>\n{% endif %}{% endfor %}{% if add_generation_prompt %}<turn>assistant\n"
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}",
        ("<end>",),
    ),
    # It strips reasoning from every answer, and its generation prompt opens the block.
    "deepseek": Family(
        "<s>{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "{% if m.role == 'system' %}{{ m.content }}{% elif m.role == 'user' %}<user>{{ m.content }}"
        "{% elif m.role == 'tool' %}<result>{{ m.content }}"
        "{% else %}<bot>{{ m.content.split('</think>')[-1] }}" + _CALLS + "</s>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<bot><think>\n{% endif %}",
        ("</s>",),
    ),
    # It trims, writes today's date, and escapes a tool's result.
    "llama3": Family(
        "<s><turn>system\nToday is {{ strftime_now('%d %b %Y') }}.<end>" + _TOOLS + "{% for m in messages %}"
        "<turn>{{ m.role }}\n\n{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}"
        "{% elif m.role == 'tool' %}{{ m.content | tojson }}{% else %}{{ m.content | trim }}{% endif %}<end>"
        "{% endfor %}{% if add_generation_prompt %}<turn>assistant\n\n{% endif %}",
        ("<end>", "</s>"),
        thinks=False,
        one_call=True,
    ),
    # No generation prompt. The tools go with the last question, and the system message only if nothing follows it.
    "mistral": Family(
        _LAST_QUESTION + "<s>{% for m in messages %}{% if m.role == 'user' %}"
        "{% if tools and loop.index0 == at.question %}[TOOLS]{{ tools | tojson }}{% endif %}[Q]"
        "{% if loop.index0 == at.question and messages[0].role == 'system' and messages[-1].role != 'assistant' %}"
        "{{ messages[0].content }}\n\n{% endif %}{{ m.content }}[/Q]"
        "{% elif m.role == 'tool' %}[R]{{ m.content }}[/R]"
        "{% elif m.role == 'assistant' %}{{ m.content }}" + _CALLS + "</s>{% endif %}{% endfor %}",
        ("</s>",),
        thinks=False,
    ),
    # Calls, results and the answer are one turn. Reasoning is written only beside a call, since the last question.
    "gemma": Family(
        "<s>" + _TOOLS + _LAST_QUESTION + "{% for m in messages %}"
        "{% if m.role == 'tool' %}{{ '<result>' if loop.previtem.role == 'tool' else '' }}{{ m.content }};"
        "{% elif m.role != 'assistant' %}<turn>{{ m.role }}\n{{ m.content | trim }}<end>\n{% else %}"
        "{% if loop.previtem.role != 'tool' %}<turn>model\n{% endif %}"
        "{% if m.tool_calls and m.reasoning and loop.index0 > at.question %}"
        "<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}{{ m.content | trim }}" + _CALLS + ""
        "{{ '<result>' if m.tool_calls else '<end>\n' }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt and messages[-1].role != 'tool' %}<turn>model\n"
        "{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}{% endif %}",
        ("</s>", "<end>", "<result>"),
    ),
    # Reasoning is a message of its own, until a final answer follows. Only the last answer ends in a stop token.
    "gpt-oss": Family(
        "<turn>system<say>{{ strftime_now('%Y-%m-%d') }}<end>" + _TOOLS + "{% for m in messages %}"
        "{% if m.role != 'assistant' %}<turn>{{ m.role }}<say>{{ m.content }}<end>{% else %}"
        "{% set later = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') %}"
        "{% if m.thinking and (loop.last or (m.tool_calls and not later | list)) %}"
        "<turn>assistant analysis<say>{{ m.thinking }}<end>{% endif %}"
        "{% if m.tool_calls %}<turn>assistant to={{ m.tool_calls[0].function.name }}<say>"
        "{{ m.tool_calls[0].function.arguments | tojson }}<call>"
        "{% else %}<turn>assistant final<say>{{ m.content }}{{ '<done>' if loop.last else '<end>' }}{% endif %}"
        "{% endif %}{% endfor %}{% if add_generation_prompt %}<turn>assistant{% endif %}",
        ("<done>", "<call>"),
        one_call=True,
    ),
    # An answer has no end token: the token that begins the next turn stops generation.
    "glm": Family(
        "{% if tools %}<turn>{{ tools | tojson }}{% endif %}" + _LAST_QUESTION + "{% for m in messages %}"
        "{% if m.role == 'assistant' %}" + _SPLIT + "<bot>\n<think>{{ thought if loop.index0 > at.question }}</think>"
        "{{ '\n' + said if said }}" + _CALLS + ""
        "{% else %}{{ {'system': '<turn>', 'user': '<user>', 'tool': '<result>'}[m.role] }}\n{{ m.content }}{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}<bot>{% endif %}",
        ("</s>", "<user>", "<result>"),
    ),
    # A switch in the system message, which it takes out, decides the header of every answer. It reads no reasoning.
    "smollm3": Family(
        "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
        "{% set opening = '<think>\n\n</think>\n' if '/no_think' in system else '' %}"
        "<turn>system\n{{ system.replace('/no_think', '') | trim or 'Be kind.' }}<end>\n" + _TOOLS + ""
        "{% for m in messages if m.role != 'system' %}" + _OTHER + "<turn>assistant\n{{ opening }}{{ m.content }}"
        "" + _CALLS + "<end>\n{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant\n{{ opening }}{% endif %}",
        ("<end>",),
    ),
}


@functools.cache
def tokenizer_of(template):
    """Bytes, so that a token never straddles a prompt and its answer."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(ADDED)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, bos_token="<s>", eos_token="</s>"
    )
