# SmolLM2-135M-Instruct learns to prefer answers without pleasantries. Run it from the repository's root.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/dpo
epochs: 1
objective: {name: dpo, beta: 0.1}
data:
  train: examples/data/pairs-train.jsonl
  eval: examples/data/pairs-eval.jsonl
batch: {step_rows: 8, micro_rows: 2}
optimizer: {lr: 3.0e-5}
logging:
  samples: {prompts: ["Why is the sky blue?"], max_new_tokens: 24}
