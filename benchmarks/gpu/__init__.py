"""The tests and benchmarks that need a GPU, in a form that suits an offline GPU host. `make gpu` runs them.

The command itself imports no torch and holds no GPU memory. All work is done by its child processes, each under a
deadline, so that a crash or a hang costs only that child's result.
"""

# The parts run in this order, the most important first, because time may run out.
PARTS = {
    "kernels": "each kernel's start-up check at real models' sizes, and the kernel tests",
    "ranks": "`ductile check`, and the training tests on several ranks",
    "dense": "the benchmark of a Llama",
    "moe": "the benchmark of a mixture of experts",
    "packed": "the benchmark of a Llama on packed rows",
    "lora": "the benchmark of NF4 and LoRA",
    "dpo": "the benchmark of DPO, beside TRL",
    "offload": "the benchmark of a Llama with its state in host memory, beside FSDP2's CPU offload",
    "profile": "each job's slowest CUDA kernels and idle share, and each kernel's time beside torch's own",
}
PART_SECONDS = 510
