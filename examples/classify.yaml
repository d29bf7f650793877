# SmolLM2-135M learns to date a paragraph of a State of the Union address. Run it from the repository's root.
model: HuggingFaceTB/SmolLM2-135M
output: runs/classify
epochs: 1
objective: classify
data:
  train: examples/data/eras-train.jsonl
  eval: examples/data/eras-eval.jsonl
batch: {step_rows: 16, micro_rows: 4}
optimizer: {lr: 2.0e-4, schedule: linear, warmup_steps: 0.1}
logging: {eval_every_steps: 6}
checkpoint: {keep_best: true}
best: {metric: eval_accuracy}
