# SmolLM2-135M learns to predict as SmolLM2-135M-Instruct does. Run it from the repository's root.
model: HuggingFaceTB/SmolLM2-135M
output: runs/distill
steps: 10
objective: {name: distill, teacher: HuggingFaceTB/SmolLM2-135M-Instruct}
data:
  train: examples/data/speeches-train.jsonl
  holdout: 8
  max_length: 256
batch: {step_rows: 4}
optimizer: {lr: 5.0e-5, schedule: linear, warmup_steps: 0.1}
