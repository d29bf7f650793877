# LoRA on the attention and the 32 experts of a 1.3B model that is kept in 4 bits. Run it from the repository's root.
model: ibm-granite/granite-3.1-1b-a400m-instruct
output: runs/granite-qlora
steps: 6
precision: bf16
quantize: nf4
lora: {rank: 8, alpha: 16, targets: [attention, experts]}
data:
  train: examples/data/speeches-train.jsonl
  eval: examples/data/speeches-eval.jsonl
batch: {step_rows: 6}
optimizer: {lr: 5.0e-4}
layout: {expert: all}
