"""The Muon update of SmolLM2-135M, beside torch.optim.Muon on FSDP2: python -m benchmarks.muon

An update is the gradient norm, the clipping and both optimizers. Its cost does not depend on the rows, so they are
short.
"""

import tempfile

from benchmarks.common import Work, describe_machine, require_same_loss, run_ductile, run_fsdp2, write_rows


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        work = Work(folder, optimizer="muon", step_rows=2, length=128)
        write_rows(work)
        results = [run_ductile(work), run_ductile(work, "Ductile, Gram form", "optimizer.muon.gram=true")]
        results.append(peer := run_fsdp2(work, "torch.optim.Muon on FSDP2"))
    print(describe_machine())
    print(f"{'':28}{'update, s':>11}{'speed':>8}{'MB a rank':>11}{'last loss':>11}")
    for result in results:
        seconds = result.least("update_seconds")
        ratio = peer.least("update_seconds") / seconds
        print(f"{result.name:28}{seconds:11.2f}{ratio:7.2f}x{result.memory_mb:11.0f}{result.loss:11.4f}")
    require_same_loss(results)


if __name__ == "__main__":
    main()
