"""LoRA on the attention and experts of Granite 3.1 1B-A400M, beside FSDP2 with PEFT: python -m benchmarks.lora

The peer's base is bf16, because transformers leaves fused experts out of NF4. Peak memory includes loading.
"""

import tempfile

from benchmarks.common import (
    Work,
    print_ratios,
    print_throughput,
    require_same_loss,
    run_ductile,
    run_fsdp2,
    write_rows,
)

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LORA = "lora={rank: 8, alpha: 16, targets: [attention, experts]}", "layout.expert=all"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        work = Work(folder, GRANITE, steps=4, step_rows=4)
        write_rows(work)
        packed, floating = (
            run_ductile(work, "Ductile, NF4", *LORA, "quantize=nf4"),
            run_ductile(work, "Ductile, bf16", *LORA),
        )
        peers = [
            run_fsdp2(work, "FSDP2 + PEFT", "--lora", "--experts=grouped_mm"),
            run_fsdp2(
                work, "FSDP2 + PEFT, weights kept, one reduction a step", "--lora", "--experts=grouped_mm", "--keep"
            ),
        ]
    print_throughput([packed, floating, *peers], tolerance=0.1)  # NF4 changes the model
    require_same_loss([floating, *peers])
    for ours in (packed, floating):
        for peer in peers:
            print_ratios(ours, [peer])


if __name__ == "__main__":
    main()
