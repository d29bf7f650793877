"""One optimizer for a sharded model: AdamW and Muon, by explicit roles."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import torch
import xxhash
from torch import Tensor

from ductile.errors import InputError, nearest, require_same
from ductile.optim.adamw import adamw_update
from ductile.optim.clip import clip_gradients
from ductile.optim.muon import MuonParameter, muon_update
from ductile.optim.muon_plan import Matrix, plan_exchanges
from ductile.parallel.model import ShardedModel
from ductile.parallel.window import Gradients
from ductile.state.optimizer_record import OptimizerRecord, ParameterState, require_same_options
from ductile.state.options import AdamW, Clip, Muon, OptimizerOptions, Role
from ductile.state.placement import require_same_placements
from ductile.transport.group import Group

_DEFAULT_ADAMW = AdamW()


class Optimizer:
    """Updates this rank's pieces. Making one is collective.

    Args:
        adamw: The settings of every parameter that `roles` does not give to Muon.
        muon: The settings of those that it does.
        roles: A `Role` by parameter name. Nothing is guessed from a name or a shape.
        clip: A limit on the global norm, or a `Clip`.
        masters: Update an fp32 copy of each parameter that is stored in 16 bits, and keep its state in fp32.
    """

    def __init__(
        self,
        model: ShardedModel,
        adamw: AdamW = _DEFAULT_ADAMW,
        *,
        muon: Muon | None = None,
        roles: Mapping[str, Role] | None = None,
        clip: Clip | float | None = None,
        masters: bool = True,
    ) -> None:
        self.model = model
        self._states: dict[str, ParameterState] = {}
        self._updates = 0  # begun. By this another thread can tell whether the state that it reads is at rest.
        self._plan = functools.lru_cache(maxsize=4)(self._make_plan)
        with model.group.together() as vote:
            self.options = OptimizerOptions(adamw, muon, clip if isinstance(clip, Clip) else Clip(norm=clip), masters)
            for name in roles or {}:
                if name not in model.placements:
                    raise InputError(f"a role names {name}, which is no parameter.{nearest(name, model.placements)}")
            self.roles: Mapping[str, Role] = {p.name: (roles or {}).get(p.name, Role()) for p in model._floating}
            self._view().check()
            if muon is not None and not any(role.kind == "muon" for role in self.roles.values()):
                raise InputError("Muon has settings but no parameters: give some the role Role('muon')")
            vote.value = _digest(self.options, self.roles)
        vote.agreed("the optimizer's settings or roles")

    @torch.no_grad()
    def step(self, gradients: Gradients, *, lr_factor: float = 1.0) -> float:
        """Collective. Clip the gradients in place, update, and return the global norm from before clipping.

        A parameter with no gradient is left alone: no decay, and no tick of its clock. A gradient that is not finite
        raises `NonFiniteError` on every rank, with nothing changed; catch it to skip the window.
        """
        model, options = self.model, self.options
        with model.group.together() as vote:
            self._check(gradients, lr_factor)
            vote.value = [lr_factor, _digest(sorted(gradients.pieces))]
        vote.agreed("the learning rate or which gradients are present")
        model._drop_kept()
        lengths = {name: len(p.piece.span) for name, p in model.placements.items() if name in gradients.pieces}
        pieces = {name: gradients.pieces[name][:length] for name, length in lengths.items()}
        norm = clip_gradients(pieces, options.clip, model._replica)

        self._updates += 1
        for_muon: dict[Group, dict[str, MuonParameter]] = defaultdict(dict)
        for name, gradient in pieces.items():
            state = self._states[name] = self._ticked(name)
            tensors = {kind: tensor[: lengths[name]] for kind, tensor in state.tensors.items()}
            weight, role = tensors.get("master", model.pieces[name][: lengths[name]]), self.roles[name]
            if options.muon and role.kind == "muon":
                momentum = tensors[f"{options.muon.form}_momentum"]
                for_muon[model._groups[name]][name] = MuonParameter(weight, gradient, momentum, state.clock == 1, role)
            else:
                decay = options.adamw.weight_decay if role.decay else 0.0
                adamw_update(weight, gradient, tensors, state.clock, options.adamw, options.adamw.lr * lr_factor, decay)
        for group, parameters in for_muon.items():  # An owner's experts stay among its own ranks.
            assert options.muon
            plan = self._plan(tuple(parameters), group.world)
            muon_update(parameters, plan, options.muon, options.muon.lr * lr_factor, group)
        for name in pieces:
            if (master := self._states[name].tensors.get("master")) is not None:
                model.pieces[name].copy_(master)
        return norm

    def record(self, device: torch.device | str | None = None) -> OptimizerRecord:
        """A copy of this rank's state, by default on its own device."""
        return self._view().to(device or self.model.group.device)

    def load(self, record: OptimizerRecord, *, accept_options: bool = False) -> None:
        """Collective. Replace the state with a copy of a record of the same placements, roles and settings.

        With `accept_options`, this optimizer's settings replace the record's, if its state means the same under both.
        """
        with self.model.group.together() as vote:
            self._check_record(record, accept_options)
            vote.value = _digest(sorted((name, state.clock) for name, state in record.states.items()))
        vote.agreed("the optimizer's clocks")
        self._adopt(record.to(self.model.group.device))

    def _view(self) -> OptimizerRecord:
        return OptimizerRecord(self.options, self.model._floating, self.roles, self._states)

    def _check_record(self, record: OptimizerRecord, accept_options: bool) -> None:
        record.check()
        require_same_placements(record.placements, self.model._floating)
        for name, role in self.roles.items():
            saved = replace(record.roles[name], decay=role.decay) if accept_options else record.roles[name]
            require_same(name, "the saved role and the present one", saved, role)
        if accept_options:
            replace(record, options=self.options).check()
        else:
            require_same_options(record.options, self.options)

    def _adopt(self, record: OptimizerRecord) -> None:
        """Take a checked record's own tensors, where they are on the right device."""
        self._states = {}
        for name, state in record.states.items():
            tensors = {kind: t.detach().to(self.model.group.device) for kind, t in state.tensors.items()}
            for tensor in tensors.values():
                tensor[len(self.model.placements[name].piece.span) :] = 0
            self._states[name] = ParameterState(state.clock, tensors)

    def _check(self, gradients: Gradients, lr_factor: float) -> None:
        if not (isinstance(lr_factor, int | float) and 0 <= lr_factor < math.inf):
            raise InputError(f"lr_factor must be a finite number that is not negative, not {lr_factor!r}")
        if not isinstance(gradients, Gradients):
            raise InputError(f"step() takes what Window.finish() returns, not a {type(gradients).__name__}")
        if gradients.scale != 1:
            raise InputError(f"the gradients are still scaled by {gradients.scale}: use Window.finish()")
        for name, gradient in gradients.pieces.items():
            placement = self.model.placements.get(name)
            if placement is None or not placement.trainable:
                raise InputError(f"{name} has a gradient, but is not a trainable parameter of the model")
            placement.require_fits("gradient", gradient, gradient.dtype)
            require_same(
                name, "the device of its gradient and its own", gradient.device, self.model.pieces[name].device
            )

    def _ticked(self, name: str) -> ParameterState:
        if state := self._states.get(name):
            return replace(state, clock=state.clock + 1)
        piece = self.model.pieces[name]
        tensors: dict[str, Tensor] = {
            kind: piece.to(dtype, copy=True) if kind == "master" else torch.zeros_like(piece, dtype=dtype)
            for kind, dtype in self.options.state_dtypes(self.model.placements[name], self.roles[name]).items()
        }
        return ParameterState(1, tensors)

    def _make_plan(self, names: tuple[str, ...], world: int) -> list[list[Matrix]]:
        return plan_exchanges([(name, self.model.placements[name].piece) for name in names], world)


def _digest(*values: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(values).encode())
