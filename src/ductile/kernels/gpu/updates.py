"""Fused optimizer updates, in one launch for each combination of dtypes.

The same launch clips the gradient and writes the 16-bit copy of a master weight. The arithmetic matches the plain forms
operation for operation.
"""

import functools
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from ductile.kernels.gpu.launch import launch
from ductile.kernels.gpu.tables import Row, are_flat, my_span, over_table, read, scalar, tables, widened, write
from ductile.kernels.updates import AdamWPiece, AdamWRule, MomentumPiece, UpdatePiece


@triton.jit
def _clipped(address, factor_at, at, stop, TYPE: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    """Load and clip a block of the gradient, and return it in fp32. It is written back only if the factor is not 1."""
    gradient = read(address, at, stop, TYPE, BLOCK, WHOLE)
    factor = scalar(factor_at, gradient.dtype)
    gradient = (gradient * factor).to(TYPE)
    if factor != 1:
        write(address, at, stop, gradient, TYPE, BLOCK, WHOLE)
    return widened(gradient).to(tl.float32)


@triton.jit
def _opposed(first, second):
    return ((first > 0) & (second < 0)) | ((first < 0) & (second > 0))


def adamw(pieces: Sequence[AdamWPiece], rule: AdamWRule) -> Any:
    (first, second), corrections = rule.betas, functools.cache(rule.corrections)
    shared = first, 1 - first, second, 1 - second, rule.eps
    rows: list[Row] = [(p[:6], (p.factor, *shared, *corrections(p.clock), rule.lr * p.decay)) for p in pieces]
    if not are_flat(tensors for tensors, _ in rows):
        return NotImplemented
    for work in tables(rows):
        launch(update_by_adamw, work.grid, *work.arguments, *work.types, rule.cautious, **work.options)
    return None


@triton.jit
def _adamw(row, at, stop, WEIGHT, GRADIENT, MEAN, SQUARE, LARGEST, COPY, CAUTIOUS, BLOCK, WHOLE):
    # All loads come before the first store, since the compiler would not move a load past it.
    weight = read(row, at, stop, WEIGHT, BLOCK, WHOLE).to(tl.float32)
    mean = read(row + 2, at, stop, MEAN, BLOCK, WHOLE).to(tl.float32)
    square = read(row + 3, at, stop, SQUARE, BLOCK, WHOLE).to(tl.float32)
    if LARGEST is not None:
        largest = read(row + 4, at, stop, LARGEST, BLOCK, WHOLE).to(tl.float32)
    gradient = _clipped(row + 1, row + 6, at, stop, GRADIENT, BLOCK, WHOLE)

    mean = mean * scalar(row + 7) + gradient * scalar(row + 8)
    square = square * scalar(row + 9) + gradient * gradient * scalar(row + 10)
    write(row + 2, at, stop, mean, MEAN, BLOCK, WHOLE)
    write(row + 3, at, stop, square, SQUARE, BLOCK, WHOLE)
    if LARGEST is not None:
        square = tl.maximum(largest, square)
        write(row + 4, at, stop, square, LARGEST, BLOCK, WHOLE)

    eps, step_size, correction, decay = scalar(row + 11), scalar(row + 12), scalar(row + 13), scalar(row + 14)
    shrink = weight * decay
    if CAUTIOUS:
        shrink = tl.where(_opposed(shrink, mean), 0.0, shrink)
    weight -= tl.div_rn(mean, tl.sqrt_rn(square) * correction + eps) * step_size + shrink
    write(row, at, stop, weight, WEIGHT, BLOCK, WHOLE)
    if COPY is not None:
        write(row + 5, at, stop, weight, COPY, BLOCK, WHOLE)


@over_table
def update_by_adamw(
    table,
    rows,
    width,
    WEIGHT: tl.constexpr,
    GRADIENT: tl.constexpr,
    MEAN: tl.constexpr,
    SQUARE: tl.constexpr,
    LARGEST: tl.constexpr,
    COPY: tl.constexpr,
    CAUTIOUS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    row, start, ragged, stop = my_span(table, rows, width, BLOCK, BLOCKS)
    for at in range(start, ragged, BLOCK):
        _adamw(row, at, stop, WEIGHT, GRADIENT, MEAN, SQUARE, LARGEST, COPY, CAUTIOUS, BLOCK, True)
    for at in range(ragged, stop, BLOCK):
        _adamw(row, at, stop, WEIGHT, GRADIENT, MEAN, SQUARE, LARGEST, COPY, CAUTIOUS, BLOCK, False)


def move_momentum(pieces: Sequence[MomentumPiece], beta: float, nesterov: float | None) -> Any:
    rows: list[Row] = [(p[:3], (p.factor, p.gain, beta, nesterov or 0.0)) for p in pieces]
    if not are_flat(tensors for tensors, _ in rows):
        return NotImplemented
    for work in tables(rows):
        launch(update_momentum, work.grid, *work.arguments, *work.types, nesterov is not None, **work.options)
    return None


@triton.jit
def _momentum(row, at, stop, MOMENTUM, GRADIENT, DIRECTION, NESTEROV, BLOCK, WHOLE):
    momentum = read(row, at, stop, MOMENTUM, BLOCK, WHOLE).to(tl.float32)
    gradient = _clipped(row + 1, row + 3, at, stop, GRADIENT, BLOCK, WHOLE)
    gain, beta, nesterov = scalar(row + 4), scalar(row + 5), scalar(row + 6)
    momentum = momentum * beta + gradient * gain
    write(row, at, stop, momentum, MOMENTUM, BLOCK, WHOLE)
    if NESTEROV:
        momentum = momentum * beta + gradient * nesterov
    write(row + 2, at, stop, momentum, DIRECTION, BLOCK, WHOLE)


@over_table
def update_momentum(
    table,
    rows,
    width,
    MOMENTUM: tl.constexpr,
    GRADIENT: tl.constexpr,
    DIRECTION: tl.constexpr,
    NESTEROV: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    row, start, ragged, stop = my_span(table, rows, width, BLOCK, BLOCKS)
    for at in range(start, ragged, BLOCK):
        _momentum(row, at, stop, MOMENTUM, GRADIENT, DIRECTION, NESTEROV, BLOCK, True)
    for at in range(ragged, stop, BLOCK):
        _momentum(row, at, stop, MOMENTUM, GRADIENT, DIRECTION, NESTEROV, BLOCK, False)


def apply_updates(pieces: Sequence[UpdatePiece], cautious: bool) -> Any:
    rows: list[Row] = [(p[:3], (p.rate, p.decay, 1 - p.decay)) for p in pieces]
    if not are_flat(tensors for tensors, _ in rows):
        return NotImplemented
    for work in tables(rows):
        launch(update_weights, work.grid, *work.arguments, *work.types, cautious, **work.options)
    return None


@triton.jit
def _apply(row, at, stop, WEIGHT, UPDATE, COPY, CAUTIOUS, BLOCK, WHOLE):
    weight = read(row, at, stop, WEIGHT, BLOCK, WHOLE).to(tl.float32)
    update = read(row + 1, at, stop, UPDATE, BLOCK, WHOLE)
    rate, decay, retained = scalar(row + 3), scalar(row + 4), scalar(row + 5)
    if CAUTIOUS:
        shrink = tl.where(decay == 0, 0.0, weight * decay)  # so that a weight of -0 keeps its sign
        weight -= tl.where(_opposed(shrink, update), 0.0, shrink)
    else:
        weight *= retained
    weight -= update.to(tl.float32) * rate
    write(row, at, stop, weight, WEIGHT, BLOCK, WHOLE)
    if COPY is not None:
        write(row + 2, at, stop, weight, COPY, BLOCK, WHOLE)


@over_table
def update_weights(
    table,
    rows,
    width,
    WEIGHT: tl.constexpr,
    UPDATE: tl.constexpr,
    COPY: tl.constexpr,
    CAUTIOUS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    row, start, ragged, stop = my_span(table, rows, width, BLOCK, BLOCKS)
    for at in range(start, ragged, BLOCK):
        _apply(row, at, stop, WEIGHT, UPDATE, COPY, CAUTIOUS, BLOCK, True)
    for at in range(ragged, stop, BLOCK):
        _apply(row, at, stop, WEIGHT, UPDATE, COPY, CAUTIOUS, BLOCK, False)
