# SmolLM2-135M-Instruct learns eight facts from twenty chats. Run it from the repository's root.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/chat
epochs: 8
data:
  train: examples/data/chats-train.jsonl
  eval: examples/data/chats-eval.jsonl
  max_length: 256
  pack: true
batch: {step_rows: 2}
optimizer: {lr: 2.0e-4, schedule: cosine, warmup_steps: 2}
logging: {eval_every_steps: 6}
