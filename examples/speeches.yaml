# SmolLM2-135M learns the style of State of the Union addresses. Run it from the repository's root.
model: HuggingFaceTB/SmolLM2-135M
output: runs/speeches
steps: 8
data:
  train: examples/data/speeches-train.jsonl
  eval: examples/data/speeches-eval.jsonl
  max_length: 512
batch: {step_rows: 8, micro_rows: 1}
optimizer: {lr: 2.0e-4, schedule: cosine, warmup_steps: 2}
