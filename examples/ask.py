"""Ask an exported chat model some questions, with transformers alone.

python examples/ask.py runs/chat/export "What is the cat called?"
"""

import sys

import transformers


def answers(folder: str, questions: list[str]) -> list[str]:
    """The model's answers, with their special tokens, which show whether the model stopped by itself."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    found = []
    for question in questions:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=40, do_sample=False)
        found.append(tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :]))
    return found


if __name__ == "__main__":
    print(*answers(sys.argv[1], sys.argv[2:]), sep="\n")
