"""The layout that `ductile reshard` gives a run's checkpoint."""

from ductile.checkpoint.reader import Checkpoint
from ductile.errors import InputError
from ductile.layout.owners import Ownership
from ductile.recipe.keys import Layout
from ductile.recipe.ownership import grid_of, resolve_owners
from ductile.run.resume import from_checkpoint
from ductile.state.placement import expert_counts


def layout_for_reshard(layout: Layout, ranks: int, source: str) -> tuple[Ownership | None, int]:
    """Return the expert owners and the replica count to write for. Layout keys that were not given keep their saved
    values, and the owners are None if they do not change."""
    given = layout.model_fields_set
    if ranks < 1:
        raise InputError(f"the rank count must be 1 or more, not {ranks}")
    if layout.replicas == "auto":
        raise InputError("layout.replicas must be a number here, since `auto` depends on the hosts of a running job")
    grid_of(layout, ranks)
    checkpoint = Checkpoint(source)
    saved = {"expert": checkpoint.manifest.ownership.degree, "replicas": checkpoint.manifest.replicas}
    layout = layout.model_copy(update={key: value for key, value in saved.items() if key not in given})
    replicas = grid_of(layout, ranks).replicas
    if not given & {"expert", "owners"}:
        return None, replicas
    loads = from_checkpoint(checkpoint)[0].loads if layout.owners == "balanced" else {}
    experts = expert_counts(checkpoint.manifest.placements().values())
    return resolve_owners(layout, ranks, experts, loads), replicas
