"""Recipes that are well formed and still cannot run."""

from ductile.errors import InputError
from ductile.layout.owners import check_degree
from ductile.training.recipe import Layout


def check_layout(layout: Layout, ranks: int) -> None:
    if ranks % (cell := layout.tensor * layout.replicas):
        raise InputError(f"layout.tensor x layout.replicas is {cell}, which does not divide {ranks} ranks")
    if layout.expert != "all":
        check_degree(layout.expert, ranks // cell)
    _refuse_reserved({"layout.tensor": layout.tensor > 1, "layout.replicas": layout.replicas > 1})


def _refuse_reserved(asked: dict[str, bool]) -> None:
    for key in filter(asked.__getitem__, asked):
        raise InputError(f"{key} is reserved: this release supports only its default")
