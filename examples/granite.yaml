# Fine-tunes the last four layers of a mixture of 32 experts. Run it from the repository's root.
model: ibm-granite/granite-3.1-1b-a400m-instruct
output: runs/granite
steps: 10
precision: bf16
freeze: ["model.embed_tokens.*", "model.layers.?.*", "model.layers.1?.*"]
data:
  train: examples/data/speeches-train.jsonl
  eval: examples/data/speeches-eval.jsonl
batch: {step_rows: 6}
moe: {balance_loss: 0.001}
layout: {expert: all, owners: balanced}
