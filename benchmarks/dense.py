"""Full training of SmolLM2-135M with AdamW, beside FSDP2: python -m benchmarks.dense"""

import argparse
import tempfile

from benchmarks.common import Work, describe_machine, require_same_loss, run_ductile, run_fsdp2, write_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, choices=(1, 2, 4, 8))
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = Work(folder, ranks=arguments.ranks, steps=arguments.steps)
        write_rows(work)
        ours = run_ductile(work)
        peers = [run_fsdp2(work, "FSDP2"), run_fsdp2(work, "FSDP2, weights kept, one reduction a step", "--keep")]
    print(describe_machine())
    print(f"{'':44}{'tokens/s':>10}{'MB a rank':>11}{'last loss':>11}")
    for result in (ours, *peers):
        print(f"{result.name:44}{result.tokens_a_second:10.0f}{result.memory_mb:11.0f}{result.loss:11.4f}")
    require_same_loss([ours, *peers])
    print(f"speed:  {ours.tokens_a_second / max(peer.tokens_a_second for peer in peers):.2f} of the faster peer's")
    print(f"memory: {ours.memory_mb / min(peer.memory_mb for peer in peers):.2f} of the smaller peer's")


if __name__ == "__main__":
    main()
