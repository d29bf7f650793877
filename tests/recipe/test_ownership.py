from ductile.layout.grid import Grid
from ductile.layout.owners import choose_owners
from ductile.recipe.ownership import describe_ownership


def lines(experts, grid, degree):
    return describe_ownership(choose_owners({0: experts}, grid.shard_ranks, degree, None), grid)


def test_a_run_says_when_ranks_have_no_expert_to_run():
    assert "8 experts, so only that many of a replica's 32 ranks" in lines(8, Grid(32, 1, 1), 8)[1]
    assert len(lines(8, Grid(32, 4, 1), 8)) == 1
    assert lines(8, Grid(32, 1, 1), 1) == []
