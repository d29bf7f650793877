"""What a job is asked to do, and all that has been prepared for it."""

from dataclasses import dataclass, replace
from typing import Any

from ductile.data.order import Order
from ductile.data.rows import Rows
from ductile.errors import InputError
from ductile.estimates.cost import Cost
from ductile.estimates.room import Room
from ductile.files.durable import Location
from ductile.layout.copy import Fill
from ductile.layout.hosts import Hosts
from ductile.layout.owners import Ownership
from ductile.models.description import Description
from ductile.objectives.objective import Objective
from ductile.recipe.keys import Recipe
from ductile.run.resume import TENSOR_SPLIT, About, Position, review_rounding
from ductile.state.levels import Offload, Recompute
from ductile.state.options import Role
from ductile.training.inputs.frozen import SecondModel
from ductile.training.inputs.prompts import Prompts


@dataclass(frozen=True)
class Request:
    """What the command line asked for."""

    recipe: Recipe
    microbatches: int | None = None  # stop after this many more
    deadline: float | None = None  # stop at this time since the epoch
    accept_changes: bool = False
    grace: float = 600.0  # seconds from a signal, or a death, in which to save
    timeout: float = 1800.0  # seconds that a rank waits for another
    elastic: bool = False  # the launcher may bring any number of ranks, so the layout is fitted to them
    fitted_to_one_replica: bool = False  # although the recipe asks for more
    counted_from: int | None = None  # the row from which `microbatches` count, if this may be a restart
    hosts: Hosts | None = None  # for `layout.replicas: auto`, once the ranks have met
    room: Room | None = None  # for `recompute` and `offload`: the least that any rank has, once the ranks have met
    too_large: tuple[tuple[Recompute, Offload], ...] = ()  # the settings that have run out of memory in this job
    shortages: tuple[str, ...] = ()  # what the launcher has said of those, for the journal


@dataclass(frozen=True, eq=False)
class Job:
    about: About
    position: Position
    checkpoint: Location | None  # to resume from
    finished: bool  # and saved in this run's own folder, so that there is nothing to do
    damaged: dict[str, str]  # what is wrong with each newer checkpoint, by its path
    description: Description
    module: Any  # on the meta device
    weights: Fill | None  # unless a checkpoint holds them all
    roles: dict[str, Role]
    ownership: Ownership
    order: Order
    train: Rows
    evaluation: dict[str, Rows]  # by the source's name, which is "" for those that have none
    prompts: Prompts | None
    objective: Objective
    second: SecondModel | None  # the objective's frozen model, unless that is the base of the adapters
    cost: Cost
    accept_changes: bool
    notices: list[str]
    saved: About | None  # as the checkpoint has it

    @property
    def recipe(self) -> Recipe:
        return self.about.recipe

    def with_frozen(self, identity: str | None) -> "Job":
        """The second model's weights are known only once they have been read. None stands for the adapters' base."""
        name = self.second.name if self.second else self.recipe.model
        notices, change = self.notices, f"the weights of {name} are not those of the run's frozen model"
        if self.saved and self.saved.frozen != identity:
            if self.saved.frozen is None:
                change = f"the frozen model is now {name}, and the run had no second model"
            if not self.accept_changes:
                raise InputError(
                    f"the run cannot resume as it was: {change}. "
                    "Undo that, use a new `output`, or pass --accept-changes"
                )
            notices = [*notices, f"Accepted: {change}."]
        return replace(self, about=replace(self.about, frozen=identity), notices=notices)

    def with_arithmetic(self, kernels: str, tensor_split: str) -> "Job":
        """Which kernels run, and which layers tensor ranks split, is known only once the model is sharded."""
        facts = {"kernels": kernels} | ({TENSOR_SPLIT: tensor_split} if tensor_split else {})
        about = replace(self.about, environment=self.about.environment | facts)
        rounding = review_rounding(self.saved, about) if self.saved else []
        return replace(self, about=about, notices=[*self.notices, *rounding])
