"""The trial of the experts' kernel, on two experts with the shapes and options of the model's."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ductile.kernels.experts import ExpertGroups, ExpertStack, Gate, experts_kernel
from ductile.kernels.projection import Factors, Weight
from ductile.kernels.state import IntegerSums, add_rounded
from ductile.kernels.trials.trial import Mismatch, Trial, random_tensors, require_close, require_same_bits

_COUNTS = ((70, 3, 67), (0, 2, 0))  # Row counts by expert and source. Source 1 is idle.
_TOKENS = 50


@dataclass(frozen=True)
class AdapterForm:
    rank: int
    dtype: torch.dtype
    half: int | None = None
    dropout: bool = False


@dataclass(frozen=True)
class Form:
    """The properties of a projection that decide which kernels it launches."""

    transposed: bool = False
    bias: bool = False
    trained: bool = True  # whether the base weight and the bias are trained
    adapters: tuple[AdapterForm, ...] = ()


def trials(dtype: torch.dtype, width: int, inner: int, up: Form, gate: Gate, down: Form) -> list[Trial]:
    """The trial runs at the model's own widths, since the kernels are specialised on them."""
    return [Trial(experts_kernel.name, _run, (dtype, width, inner, up, gate, down))]


def _run(device: torch.device, dtype: torch.dtype, width: int, inner: int, up: Form, gate: Gate, down: Form) -> None:
    """Check that all sources together give the same bits as each source alone, and that those match plain torch."""
    sides = inner * (2 if gate.halves else 1), width
    experts = ExpertStack(
        _weight(up, *sides, gate, dtype, device), gate, _weight(down, width, inner, gate, dtype, device), dtype
    )
    trained = [t for form, weight in ((up, experts.up), (down, experts.down)) for t in _trained(weight, form)]
    counts = torch.tensor(_COUNTS, device="cpu")
    groups = torch.arange(counts.numel(), device="cpu").repeat_interleave(counts.flatten())
    tokens, d_results = (t / 2 for t in random_tensors(device, dtype, (_TOKENS, width), (len(groups), width)))
    rows = _Rows(tokens, d_results, groups, torch.arange(len(groups), device="cpu"))

    sums, added = ([torch.ones_like(t, dtype=torch.float32) for t in trained] for _ in range(2))
    together = rows.run(experts, 3, trained, sums, adding=True, idle={1})
    integers, rounded = _integer_sums(trained, device), _integer_sums(trained, device)
    rows.run(experts, 3, trained, integers, adding=True, idle={1})
    for source in (0, 2):
        part, written = rows.of(source), [torch.full_like(t, torch.nan) for t in trained]
        alone = part.run(experts, 1, trained, written, adding=False)
        theirs = [t.index_select(0, part.numbers.to(device)) for t in together]
        require_same_bits(alone, theirs, "depends on a row's neighbours")
        added = [total.add_(gradient) for total, gradient in zip(added, written, strict=True)]
        flats = [replace(total, integers=total.integers.view(-1)) for total in rounded]
        add_rounded.plain([(total, [gradient.reshape(-1)]) for total, gradient in zip(flats, written, strict=True)])
    ours, theirs = (
        [each[0].peaks, *(total.integers for total in each)] if each else [] for each in (integers, rounded)
    )
    require_same_bits([*sums, *ours], [*added, *theirs], "gives other sums than its gradients add up to")

    # Compare one source with plain torch. Dropout is off, since torch cannot draw the kernel's mask.
    plain = replace(experts, up=_without_dropout(experts.up), down=_without_dropout(experts.down))
    part, sums = rows.of(0), [torch.zeros_like(t, dtype=torch.float32) for t in trained]
    actual = [*part.run(plain, 1, trained, sums, adding=True), *sums]
    dtypes = [dtype, *(t.dtype for t in trained)]
    require_close(actual, part.expected(plain, trained), max(dtypes, key=lambda each: torch.finfo(each).eps))


@dataclass(frozen=True, eq=False)
class _Rows:
    tokens: Tensor
    d_results: Tensor
    groups: Tensor  # each row's group, on the host
    numbers: Tensor  # each row's index among the rows of all sources

    def of(self, source: int) -> "_Rows":
        numbers = self.numbers[self.groups % 3 == source]
        d_results = self.d_results.index_select(0, numbers.to(self.tokens.device))
        return _Rows(self.tokens, d_results, self.groups[numbers] // 3, numbers)

    def run(
        self,
        experts: ExpertStack,
        sources: int,
        trained: Sequence[Tensor],
        gradients: Sequence[Tensor | IntegerSums],
        *,
        adding: bool,
        idle: frozenset[int] | set[int] = frozenset(),
    ) -> list[Tensor]:
        """Return the results and the rows' gradients. The kernel is asked to store them in reverse order."""
        device, kernel = experts.device, experts_kernel.on(experts.device.type)(experts)
        if kernel is None:
            raise Mismatch("it declined its trial's tensors")
        starts = torch.searchsorted(self.groups, torch.arange(len(_COUNTS) * sources + 1, device="cpu")).to(device)
        places, numbers = torch.arange(len(self.groups), device=device).flip(0), self.numbers.to(device)
        results = kernel.forward(self.tokens, ExpertGroups(starts, sources, numbers % _TOKENS, places, lambda: numbers))
        by_weight = dict(zip(trained, gradients, strict=True))
        return [results.flip(0), kernel.backward(self.d_results.flip(0), by_weight, adding=adding, idle=idle).flip(0)]

    def expected(self, experts: ExpertStack, trained: Sequence[Tensor]) -> list[Tensor]:
        """The reference for the first expert: fp32 on the host, but rounded wherever that could affect a clamp."""
        stacks = itertools.chain(*(_trained(weight, Form()) for weight in (experts.up, experts.down)))
        leaves = {stack: stack.cpu().float().detach().requires_grad_() for stack in stacks}

        def project(x: Tensor, weight: Weight) -> Tensor:
            matrix, bias = leaves[weight.stored[0]][0], None if weight.bias is None else leaves[weight.bias][0]
            out = F.linear(x, matrix.T if weight.transposed else matrix, bias)
            for adapter in weight.adapters:
                latent = _rounded(adapter.scale * F.linear(x, leaves[adapter.a][0]), adapter.a.dtype)
                out[:, adapter.outputs or slice(None)] += F.linear(latent, leaves[adapter.b][0])
            return _rounded(out, experts.dtype)

        x = self.tokens.cpu().float()[self.numbers % _TOKENS].requires_grad_()
        with torch.enable_grad():
            out = project(experts.gate(project(x, experts.up)), experts.down)
        wanted = [x, *(leaves[stack] for stack in trained)]
        return [out.detach(), *torch.autograd.grad(out, wanted, self.d_results.cpu().float())]


def _integer_sums(trained: Sequence[Tensor], device: torch.device) -> list[IntegerSums]:
    peaks = torch.zeros(len(trained), dtype=torch.int32, device=device)
    return [
        IntegerSums(torch.ones_like(t, dtype=torch.int64), 2.0**12, peaks, index) for index, t in enumerate(trained)
    ]


def _rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to the dtype, with a straight-through gradient."""
    return values + (values.to(dtype) - values).detach()


def _weight(form: Form, outputs: int, inputs: int, gate: Gate, dtype: torch.dtype, device: torch.device) -> Weight:
    experts, half, adapters = len(_COUNTS), outputs // 2, []
    values, bias = random_tensors(device, dtype, (experts, outputs, inputs), (experts, outputs))
    values = (values.mT.contiguous() if form.transposed else values) * inputs**-0.5
    for adapter in form.adapters:
        some = None
        if adapter.half is not None:
            apart = slice(adapter.half * half, (adapter.half + 1) * half)
            some = slice(adapter.half, None, 2) if gate.halves == "interleaved" else apart
        shapes = (experts, half if some else outputs, adapter.rank), (experts, adapter.rank, inputs)
        b, a = random_tensors(device, adapter.dtype, *shapes)
        adapters.append(Factors(a * inputs**-0.5, b * adapter.rank**-0.5, 0.5, 0.25 * adapter.dropout, some))
    matrix = values.mT if form.transposed else values
    return Weight(outputs, inputs, [values], lambda: matrix, form.transposed, bias / 4 if form.bias else None, adapters)


def _trained(weight: Weight, form: Form) -> list[Tensor]:
    base = [tensor for tensor in (weight.values, weight.bias) if tensor is not None and form.trained]
    return [*base, *(factor for adapter in weight.adapters for factor in (adapter.a, adapter.b))]


def _without_dropout(weight: Weight) -> Weight:
    return replace(weight, adapters=[replace(adapter, dropout=0.0) for adapter in weight.adapters])
