"""Print each job's count and estimate, and where the memory at its peak was allocated. The last line is JSON."""

import argparse
import json

from tests.gpu import simulated

simulated.install()  # before transformers imports Triton

from ductile.launch.worker import quieten_libraries  # noqa: E402
from tests.gpu.footprint.count import count  # noqa: E402
from tests.gpu.footprint.jobs import JOBS, WHOLE_MODELS  # noqa: E402


def show(name, job):
    found = count(job)
    device, host, planned = found.device, found.host, found.planned
    print(f"\n{name}, with {found.levels}: {device.peak / 1e9:.2f} GB, and the plan says {planned['memory'] / 1e9:.2f}")
    print("  " + ", ".join(f"{site} {size / 1e9:.2f}" for site, size in device.at_peak.most_common(12)), flush=True)
    return {
        "name": name,
        "layers": job.config.num_hidden_layers,
        "tokens": job.tokens,
        "ranks": job.ranks,
        "settings": [setting for setting in job.settings if setting.startswith("layout.")],
        "levels": found.levels,
        "limit": job.memory if name in WHOLE_MODELS else None,
        "device": {"count": device.peak, "plan": planned["memory"]},
        "host": {"count": host.peak, "plan": planned["offloaded"]},
    }


def main():
    parser = argparse.ArgumentParser("python -m tests.gpu.footprint", description=__doc__)
    parser.add_argument("words", nargs="?", default="", help="count only the jobs whose names have these words")
    words = parser.parse_args().words
    quieten_libraries()
    print(f"\n{json.dumps([show(name, job) for name, job in JOBS.items() if words in name])}")


if __name__ == "__main__":
    main()
