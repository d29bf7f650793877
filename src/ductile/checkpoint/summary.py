"""What a checkpoint holds, from its manifest alone."""

import math
from collections import Counter
from typing import Any

from ductile.checkpoint.reader import Checkpoint
from ductile.redaction import redact_all
from ductile.state.schema import to_json


def summarise(checkpoint: Checkpoint) -> dict[str, Any]:
    """A summary as JSON data. `step` and `row` are null for a checkpoint that `ductile train` did not write."""
    manifest = checkpoint.manifest
    optimizer, window = manifest.optimizer, manifest.window
    position = manifest.extra.get("position")
    position = position if isinstance(position, dict) else {}
    ownership = manifest.ownership
    owners = {"expert": ownership.degree, "owners": to_json(ownership)["layers"]}
    sizes = Counter(dict.fromkeys(("weights", "buffers", "optimizer", "window"), 0))
    for key, stored in checkpoint.stored.items():
        sizes[key.partition("/")[0].partition("-")[0]] += stored.nbytes
    return {
        "path": str(checkpoint.folder),
        "format_version": manifest.version,
        "step": position.get("step"),
        "row": position.get("row"),
        "window": window
        and {
            "microbatches": window.totals.microbatches,
            "count": window.totals.count,
            "weight": window.totals.weight,
            "scale": window.scale,
            "sums": "fixed" if window.fixed else "float",
            "gradients": len(window.present),
        },
        "layout": {
            "ranks": manifest.ranks,
            **({"replicas": manifest.replicas} if manifest.replicas > 1 else {}),
            **(owners if ownership.layers else {}),
        },
        "base": manifest.base and manifest.base.identity,
        "optimizer": optimizer and to_json(optimizer.options),
        "bytes": {**sizes, "files": sum(seal.size for seal in (*manifest.shards, *manifest.attachments.values()))},
        "parameters": {
            name: {
                "shape": list(entry.shape),
                "values": math.prod(entry.shape),
                "dtype": str(entry.dtype).removeprefix("torch."),
                "aliases": list(entry.aliases),
                "role": "frozen" if not entry.trainable else optimizer and optimizer.roles[name].kind,
                "clock": optimizer and optimizer.clocks.get(name, 0),
            }
            for name, entry in manifest.parameters.items()
        },
        "extra": redact_all(manifest.extra),
    }
