"""Full training of SmolLM2-135M with AdamW, beside FSDP2: python -m benchmarks.dense"""

import argparse
import tempfile

from benchmarks.common import Work, print_ratios, print_throughput, run_ductile, run_fsdp2, write_rows
from ductile.training.launch import HUGE_PAGES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, choices=(1, 2, 4, 8))
    parser.add_argument("--steps", type=int, default=Work.steps)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = Work(folder, ranks=arguments.ranks, steps=arguments.steps)
        write_rows(work)
        ours = [run_ductile(work), run_ductile(work, "Ductile, weights kept", "keep_gathered=true")]
        peers = [run_fsdp2(work, "FSDP2"), run_fsdp2(work, "FSDP2, weights kept, one reduction a step", "--keep")]
        # Not a setting that FSDP2 documents. It shows how much of the lead is the allocator's.
        tunables = {"GLIBC_TUNABLES": f"{HUGE_PAGES}:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**31 - 1}"}
        tuned = run_fsdp2(work, "the same, with Ductile's allocator settings", "--keep", environment=tunables)
    print_throughput([*ours, *peers, tuned])
    for result, peer in zip(ours, peers, strict=True):
        print_ratios(result, [peer])


if __name__ == "__main__":
    main()
