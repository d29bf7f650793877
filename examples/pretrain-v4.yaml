# A DeepSeek-V4 of 1.4M parameters learns English from scratch, a byte at a time. Run it from the repository's root.
model: examples/small-v4
init: random
output: runs/pretrain-v4
steps: 150
data:
  train: examples/data/speeches-train.jsonl
  eval: examples/data/speeches-eval.jsonl
  max_length: 256
batch: {step_rows: 8, micro_rows: 4}
optimizer: {name: muon, lr: 1.0e-2, betas: [0.9, 0.95], weight_decay: 0.05, schedule: wsd, warmup_steps: 10, decay_steps: 60}
moe: {bias_rate: 0.001}
indexer_loss: 1.0
layout: {expert: all}
logging: {every_steps: 10}
