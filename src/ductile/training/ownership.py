"""From a recipe's layout to each layer's owners."""

from collections.abc import Mapping, Sequence

from ductile.checkpoint.reader import Checkpoint
from ductile.errors import InputError
from ductile.layout.owners import Ownership, balanced, check_degree, choose_owners
from ductile.state.placement import expert_counts
from ductile.training.limits import check_layout
from ductile.training.recipe import Layout
from ductile.training.resume import from_checkpoint


def resolve_owners(
    layout: Layout, ranks: int, experts: Mapping[int, int], loads: Mapping[int, Sequence[int]]
) -> Ownership:
    """`balanced` splits evenly until there are loads to go by."""
    if not experts and (layout.expert != 1 or layout.owners is not None):
        raise InputError("layout.expert must be 1 and layout.owners null: this model has no experts to give to owners")
    degree = ranks if layout.expert == "all" else layout.expert
    if layout.owners != "balanced":
        return choose_owners(experts, ranks, degree, layout.owners)
    check_degree(degree, ranks)
    return choose_owners(experts, ranks, degree, {layer: balanced(loads[layer], degree) for layer in loads})


def owners_for_reshard(layout: Layout, ranks: int, source: str) -> Ownership | None:
    """A degree that the command does not give stays as it was saved. None keeps the saved owners too."""
    check_layout(layout, ranks)
    if not layout.model_fields_set & {"expert", "owners"}:
        return None
    checkpoint = Checkpoint(source)
    if "expert" not in layout.model_fields_set:
        layout = layout.model_copy(update={"expert": checkpoint.manifest.ownership.degree})
    loads = from_checkpoint(checkpoint)[0].loads if layout.owners == "balanced" else {}
    return resolve_owners(layout, ranks, expert_counts(checkpoint.manifest.placements().values()), loads)
