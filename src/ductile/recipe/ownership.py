"""Converting a recipe's `layout` into the grid of ranks and each layer's expert owners."""

from collections.abc import Mapping, Sequence

from ductile.errors import InputError
from ductile.layout.grid import Grid
from ductile.layout.owners import Ownership, balanced, check_degree, choose_owners, describe_owners
from ductile.recipe.keys import Layout


def grid_of(layout: Layout, ranks: int) -> Grid:
    """An unresolved `replicas: auto` counts as 1, which fits the ranks if any count does."""
    grid = Grid(ranks, 1 if layout.replicas == "auto" else layout.replicas, layout.tensor, layout.context)
    if layout.expert != "all":
        check_degree(layout.expert, grid.shard_ranks)
    return grid


def resolve_owners(
    layout: Layout, ranks: int, experts: Mapping[int, int], loads: Mapping[int, Sequence[int]]
) -> Ownership:
    """Return each layer's expert owners. `balanced` splits the experts evenly until `loads` has token counts."""
    if not experts and (layout.expert != 1 or layout.owners is not None):
        raise InputError("layout.expert must be 1 and layout.owners null: this model has no experts to give to owners")
    shards = grid_of(layout, ranks).shard_ranks
    degree = shards if layout.expert == "all" else layout.expert
    if layout.owners != "balanced":
        return choose_owners(experts, shards, degree, layout.owners)
    return choose_owners(experts, shards, degree, {layer: balanced(loads[layer], degree) for layer in loads})


def describe_ownership(ownership: Ownership, grid: Grid) -> list[str]:
    """Return notices that list the expert owners, and warn if some ranks have no expert to run."""
    if ownership.degree == 1:
        return []
    lines = [f"Expert owners: {describe_owners(ownership.layers)}."]
    fewest = min((edges[-1] for edges in ownership.layers.values() if edges), default=grid.replica_ranks)
    if fewest < grid.replica_ranks:
        lines.append(
            f"A layer has {fewest} experts, so only that many of a replica's {grid.replica_ranks} ranks run them. "
            "layout.expert=1 spreads the work over all."
        )
    return lines
