"""One optimizer for a sharded model: AdamW and Muon, by explicit roles."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch
import xxhash
from torch import Tensor

from ductile.errors import InputError, nearest, require_same
from ductile.internals import copy_all, zero_all
from ductile.kernels import updates
from ductile.optim import muon_plan
from ductile.optim.clip import start_clipping
from ductile.optim.kernel_setup import set_up_step_kernels
from ductile.optim.muon import MuonParameter, muon_update
from ductile.optim.muon_exchange import Exchange, exchange_of
from ductile.optim.step_gradients import StepGradients, unedited, unpadded
from ductile.parallel.model import ShardedModel
from ductile.parallel.offload.streaming import Row, stream_rows
from ductile.state.optimizer_record import OptimizerRecord, ParameterState, require_same_options
from ductile.state.options import AdamW, Clip, Muon, OptimizerOptions, Role
from ductile.state.placement import require_same_placements
from ductile.state.window_record import Gradients
from ductile.transport.group import Group

_DEFAULT_ADAMW = AdamW()


class Optimizer:
    """Updates this rank's pieces. Creating it is collective.

    Args:
        adamw: The settings of every parameter that `roles` does not give to Muon.
        muon: The settings of the parameters whose role is Muon.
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
        self.updates_begun = 0
        """By this count, another thread can tell whether the state changed while it was reading it."""
        self._lengths = {name: len(placement.piece.span) for name, placement in model.placements.items()}
        self._plan = functools.lru_cache(maxsize=4)(self._make_plan)
        with model.group.together() as vote:
            self.options = OptimizerOptions(adamw, muon, clip if isinstance(clip, Clip) else Clip(norm=clip), masters)
            for name in roles or {}:
                if name not in model.placements:
                    raise InputError(f"a role names {name}, which is no parameter.{nearest(name, model.placements)}")
            self.roles: Mapping[str, Role] = {p.name: (roles or {}).get(p.name, Role()) for p in model.state.floating}
            self.view().check()
            if muon is not None and not any(role.kind == "muon" for role in self.roles.values()):
                raise InputError("Muon has settings but no parameters: give some the role Role('muon')")
            vote.value = _digest(self.options, self.roles)
        vote.agreed("the optimizer's settings or roles")
        set_up_step_kernels(model, self.options, self.roles)

    @torch.no_grad()
    def step(self, gradients: Gradients, *, lr_factor: float = 1.0) -> float:
        """Collective. Clip the gradients in place, update, and return the global norm from before clipping.

        A parameter with no gradient is left alone: it is not decayed, and its step count (`clock`) stays. A gradient
        that is not finite raises `NonFiniteError` on every rank, with nothing changed; catch it to skip the window.
        """
        model, options = self.model, self.options
        with model.group.together() as vote:
            self._check(gradients, lr_factor)
            # Before the vote, so that no rank is a step ahead while another's file is written: a rescue needs one step.
            model.state.wait_for_save()
            vote.value = [lr_factor, _digest(sorted(gradients.pieces))]
        vote.agreed("the learning rate or which gradients are present")
        model.rounds.drop_kept_weights()
        present = StepGradients(model, gradients.pieces, self._lengths)
        norm, factors = start_clipping(present, options.clip)

        self.updates_begun += 1
        self._advance_clocks(present.pieces)
        for_adamw = {}
        for_muon: dict[Group, dict[str, MuonParameter]] = defaultdict(dict)
        for name, gradient in present.pieces.items():
            factor = factors[name]
            state, role, stored = self._states[name], self.roles[name], self._unpadded(name, model.pieces[name])
            tensors = {kind: self._unpadded(name, tensor) for kind, tensor in state.tensors.items()}
            weight, copy = (tensors["master"], stored) if "master" in tensors else (stored, None)
            if options.muon and role.kind == "muon":
                momentum, shape = tensors[f"{options.muon.form}_momentum"], model.placements[name].piece.shape
                parameter = MuonParameter(weight, gradient, momentum, copy, factor, state.clock == 1, shape, role)
                for_muon[model.state.sharded_over[name]][name] = parameter
            else:
                moments = tensors["exp_avg"], tensors["exp_avg_sq"], tensors.get("max_exp_avg_sq")
                decay = options.adamw.weight_decay if role.decay else 0.0
                for_adamw[name] = updates.AdamWPiece(weight, gradient, *moments, copy, factor, state.clock, decay)
        adamw = options.adamw
        rule = updates.AdamWRule(adamw.lr * lr_factor, adamw.betas, adamw.eps, adamw.cautious)
        _adamw_update(for_adamw, present, rule)
        for group, parameters in for_muon.items():  # An owner's experts stay among its own ranks.
            assert options.muon
            plan = self._plan(tuple(parameters), group.rank, group.world)
            muon_update(parameters, present, plan, options.muon, options.muon.lr * lr_factor, group)
        present.finish(factors)
        return norm

    def record(self, device: torch.device | str | None = None) -> OptimizerRecord:
        """A copy of this rank's state, by default on its own device, or with offload on the CPU."""
        return self.view().to(device or self.model.state.home)

    @torch.no_grad()
    def load(self, record: OptimizerRecord, *, accept_options: bool = False) -> None:
        """Collective. Replace the state with a copy of a record of the same placements, roles and settings.

        With `accept_options`, this optimizer's settings replace the record's, if its state means the same under both.
        """
        with self.model.group.together() as vote:
            self.check_record(record, accept_options)
            vote.value = _digest(sorted((name, state.clock) for name, state in record.states.items()))
        vote.agreed("the optimizer's clocks")
        states = {
            name: ParameterState(s.clock, {k: self._new_state(name, t.dtype).copy_(t) for k, t in s.tensors.items()})
            for name, s in record.states.items()
        }
        self.adopt(replace(record, states=states))

    def view(self) -> OptimizerRecord:
        """Like `record`, but its tensors are the live state."""
        return OptimizerRecord(self.options, self.model.state.floating, self.roles, self._states)

    def check_record(self, record: OptimizerRecord, accept_options: bool) -> None:
        """Refuse a record that does not fit this rank's optimizer. It does not communicate."""
        record.check()
        require_same_placements(record.placements, self.model.state.floating)
        for name, role in self.roles.items():
            saved = replace(record.roles[name], decay=role.decay) if accept_options else record.roles[name]
            require_same(name, "the saved role and the present one", saved, role)
        if accept_options:
            replace(record, options=self.options).check()
        else:
            require_same_options(record.options, self.options)

    def adopt(self, record: OptimizerRecord) -> None:
        """The last step of `load`, for a checked record. Tensors that are on the right device are not copied."""
        self._states = {}
        for name, state in record.states.items():
            tensors = {kind: t.detach().to(self.model.state.home) for kind, t in state.tensors.items()}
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
        devices = set()
        for name, gradient in unedited(gradients.pieces).items():
            placement = self.model.placements.get(name)
            if placement is None or not placement.trainable:
                raise InputError(f"{name} has a gradient, but is not a trainable parameter of the model")
            placement.require_fits("gradient", gradient, gradient.dtype)
            devices.add(gradient.device)
            if gradient.device != self.model.state.home:
                require_same(name, "the device of its gradient and its own", gradient.device, self.model.group.device)
        if len(devices) > 1:
            raise InputError("the gradients must be all on the GPU, or all in host memory")

    def _new_state(self, name: str, dtype: torch.dtype) -> Tensor:
        """Memory for one of a parameter's state tensors, where the state lives. It is zero only if offloaded."""
        state, slots = self.model.state, self.model.placements[name].piece.slots
        return state.link.zeros(slots, dtype) if state.link else torch.empty(slots, dtype=dtype, device=state.home)

    def _unpadded(self, name: str, piece: Tensor) -> Tensor:
        return unpadded(piece, self._lengths[name])

    def _advance_clocks(self, names: Iterable[str]) -> None:
        """Advance these parameters' step counts, and create any missing state, in a few kernel launches."""
        ticked = {}
        zeros: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        masters: dict[torch.dtype, dict[Tensor, Tensor]] = defaultdict(dict)
        for name in names:
            if state := self._states.get(name):
                ticked[name] = ParameterState(state.clock + 1, state.tensors)
                continue
            piece, dtypes = (
                self.model.pieces[name],
                self.options.state_dtypes(self.model.placements[name], self.roles[name]),
            )
            ticked[name] = ParameterState(1, {kind: self._new_state(name, dtype) for kind, dtype in dtypes.items()})
            for kind, tensor in ticked[name].tensors.items():
                if kind == "master":
                    masters[piece.dtype][tensor] = piece
                elif not self.model.state.link:  # New host memory is zero.
                    zeros[tensor.dtype].append(tensor)
        for tensors in zeros.values():
            zero_all(tensors)
        for sources in masters.values():
            stream_rows(self.model.state.link, [*sources.items()], ["write", "read"], _copy_rows)
        self._states.update(ticked)

    def _make_plan(self, names: tuple[str, ...], rank: int, world: int) -> list[Exchange]:
        pieces = [(name, self.model.placements[name].piece) for name in names]
        budget = (
            muon_plan.EXCHANGE_ELEMENTS if self.model.group.device.type == "cpu" else muon_plan.GPU_EXCHANGE_ELEMENTS
        )
        return [
            exchange_of(matrices, self.roles, rank, world)
            for matrices in muon_plan.plan_exchanges(pieces, world, budget)
        ]


def _adamw_update(pieces: Mapping[str, updates.AdamWPiece], gradients: StepGradients, rule: updates.AdamWRule) -> None:
    names = [*pieces]

    def update(indices: Sequence[int], parts: Sequence[Row]) -> None:
        updated = [names[index] for index in indices]
        fields: list[Row] = [[*part, *pieces[name][6:]] for name, part in zip(updated, parts, strict=True)]
        batch = [updates.AdamWPiece(*row) for row in fields]
        gradients.prepare(updated, [piece.gradient for piece in batch])
        updates.adamw(batch, rule)

    rows = [piece[:6] for piece in pieces.values()]
    stream_rows(gradients.link, rows, ["update", "read", "update", "update", "update", "write"], update)


def _copy_rows(indices: Sequence[int], rows: Sequence[Row]) -> None:
    copy_all([target for target, _ in rows], [source for _, source in rows])


def _digest(*values: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(values).encode())
