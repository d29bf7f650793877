"""Load two models in plain transformers and compare their loss on a JSONL file of `text`.

Usage: python examples/compare_loss.py BEFORE AFTER DATA.jsonl. AFTER may be a PEFT adapter.
Exits 1 unless the loss fell.
"""

import json
import sys
from pathlib import Path

import torch
import transformers


@torch.no_grad()
def loss_of(name: str, texts: list[str]) -> float:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    total = targets = 0.0
    for text in texts:
        ids = tokenizer(text, return_tensors="pt").input_ids
        total += model(input_ids=ids, labels=ids).loss.item() * (ids.shape[1] - 1)
        targets += ids.shape[1] - 1
    return total / targets


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    before, after, data = sys.argv[1:]
    texts = [json.loads(line)["text"] for line in Path(data).read_text().splitlines()]
    losses = [loss_of(name, texts) for name in (before, after)]
    print(f"Loss in transformers on {data}: {losses[0]:.4f} before, {losses[1]:.4f} after")
    sys.exit(0 if losses[1] < losses[0] else 1)
