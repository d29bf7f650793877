"""An optimizer's state, as plain data."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from ductile.errors import StateError, require_same
from ductile.files.durable import PathLike
from ductile.state.options import OptimizerOptions, Role
from ductile.state.placement import Placement, by_name
from ductile.state.record_file import RECORD_VERSION, load_record, require_known_version, save_record


@dataclass(frozen=True, eq=False)
class ParameterState:
    """One parameter's optimizer state: its step count, `clock`, and this rank's flat piece of each state tensor."""

    clock: int
    tensors: Mapping[str, Tensor]


@dataclass(frozen=True)
class _Description:
    options: OptimizerOptions
    placements: tuple[Placement, ...]
    roles: dict[str, Role]
    clocks: dict[str, int]


@dataclass(frozen=True, eq=False)
class OptimizerRecord:
    """One rank's optimizer. Every parameter has a placement and a role; only those that were updated have state."""

    options: OptimizerOptions
    placements: tuple[Placement, ...]
    roles: Mapping[str, Role]
    states: Mapping[str, ParameterState]
    version: int = RECORD_VERSION

    def check(self) -> None:
        require_known_version(self.version)
        placements = by_name(self.placements)
        check_roles(self.options, placements, self.roles, {name: state.clock for name, state in self.states.items()})
        for name, state in self.states.items():
            dtypes = self.options.state_dtypes(placements[name], self.roles[name])
            require_same(name, "the kind of state held and required", sorted(state.tensors), sorted(dtypes))
            for kind, dtype in dtypes.items():
                placements[name].require_fits(kind, state.tensors[kind], dtype)

    def to(self, device: torch.device | str) -> "OptimizerRecord":
        """A copy on that device."""
        states = {
            name: ParameterState(state.clock, {kind: t.to(device, copy=True) for kind, t in state.tensors.items()})
            for name, state in self.states.items()
        }
        return OptimizerRecord(self.options, self.placements, dict(self.roles), states, self.version)

    def save(self, path: PathLike) -> None:
        self.check()
        clocks = {name: state.clock for name, state in self.states.items()}
        tensors = {f"{kind}/{name}": t for name, state in self.states.items() for kind, t in state.tensors.items()}
        save_record(path, "optimizer", _Description(self.options, self.placements, dict(self.roles), clocks), tensors)

    @staticmethod
    def load(path: PathLike) -> "OptimizerRecord":
        described, tensors = load_record(path, "optimizer", _Description)
        kinds: dict[str, dict[str, Tensor]] = {name: {} for name in described.clocks}
        for key, tensor in tensors.items():
            kind, _, name = key.partition("/")
            kinds.setdefault(name, {})[kind] = tensor
        states = {name: ParameterState(described.clocks.get(name, 0), held) for name, held in kinds.items()}
        record = OptimizerRecord(described.options, described.placements, described.roles, states)
        record.check()
        return record


def check_roles(
    options: OptimizerOptions, placements: Mapping[str, Placement], roles: Mapping[str, Role], clocks: Mapping[str, int]
) -> None:
    for name in [*roles, *clocks]:
        if name not in placements:
            raise StateError(f"{name} has a role or state, but is not a listed parameter")
    for name, placement in placements.items():
        if name not in roles:
            raise StateError(f"{name} has no role")
        roles[name].check(placement)
        options.state_dtypes(placement, roles[name])
    for name, clock in clocks.items():
        if not placements[name].trainable:
            raise StateError(f"{name} has optimizer state but is frozen")
        if not 1 <= clock < 2**63:
            raise StateError(f"{name} has optimizer state, so its clock cannot be {clock}")


def require_same_options(first: OptimizerOptions, second: OptimizerOptions) -> None:
    if first == second:
        return
    theirs = asdict(second)
    for section, ours in asdict(first).items():
        if isinstance(ours, dict) and isinstance(theirs[section], dict):
            for key, value in ours.items():
                require_same("the optimizer configuration", f"{section}.{key}", value, theirs[section][key])
        require_same("the optimizer configuration", section, ours, theirs[section])
