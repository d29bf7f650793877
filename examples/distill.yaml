# SmolLM2-135M learns to answer as SmolLM2-135M-Instruct does. Run it from the repository's root.
model: HuggingFaceTB/SmolLM2-135M
output: runs/distill
epochs: 2
objective: {name: distill, teacher: HuggingFaceTB/SmolLM2-135M-Instruct}
data:
  train: {path: examples/data/pairs-train.jsonl, columns: {prompt: prompt, completion: chosen}}
  holdout: 12
  chat_template: chatml
batch: {step_rows: 8, micro_rows: 4}
optimizer: {lr: 1.0e-4, schedule: linear, warmup_steps: 0.1}
