"""Generating text with a sharded model and a KV cache. The answers do not depend on the layout.

Prompts are grouped into microbatches by their order alone, and each data rank decodes one microbatch at a time. Every
token is one round. A token's random number comes from the seed, its row's number and its place in the answer.
A single new token cannot be sliced, so context ranks each decode microbatches of their own.
"""

import inspect
import math
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import xxhash
from torch import Tensor

from ductile.errors import InputError
from ductile.models.forward import evaluating, language_model_pass, logits_at, reset_rotaries
from ductile.models.limits import position_limit
from ductile.models.probe import is_packable
from ductile.nn.seeds import derive_seed
from ductile.parallel.model import ShardedModel
from ductile.transport.device import download, upload

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by model family and release of transformers


@dataclass(frozen=True)
class Sampling:
    """How to choose tokens. A temperature of 0 takes the most likely one."""

    max_new_tokens: int = 64
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        for name, count in (
            ("max_new_tokens", self.max_new_tokens),
            ("top_k", 1 if self.top_k is None else self.top_k),
        ):
            if type(count) is not int or count < 1:
                raise InputError(f"{name} must be a positive integer, not {count!r}")
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"the temperature must be finite and not negative, not {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p}")

    def choose(self, logits: Tensor, row: int, place: int) -> int:
        """Return the token at a place in a row's answer, from its logits on the host."""
        if not self.temperature:
            return int(logits.float().argmax())
        probabilities, tokens = ((logits.double() - logits.max()) / self.temperature).softmax(dim=0), None
        if self.top_k or self.top_p < 1:
            probabilities, tokens = probabilities.sort(descending=True, stable=True)
        cumulative = probabilities[: self.top_k].cumsum(dim=0)
        if self.top_p < 1:
            cumulative = cumulative[: int(torch.searchsorted(cumulative, self.top_p * cumulative[-1])) + 1]
        uniform = (derive_seed("sample", self.seed, row, place) >> 11) / 2**53
        chosen = min(int(torch.searchsorted(cumulative, uniform * cumulative[-1], right=True)), len(cumulative) - 1)
        return chosen if tokens is None else int(tokens[chosen])


def generate(
    model: ShardedModel,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling | None = None,
    *,
    stop_ids: Collection[int] = (),
    first_row: int = 0,
    micro_rows: int = 1,
    between_tokens: Callable[[], None] = lambda: None,
) -> list[list[int]]:
    """Collective. Return each prompt's answer on every rank. All ranks pass the same arguments, between rounds.

    Args:
        prompts: The token ids of each prompt.
        sampling: By default, 64 greedy tokens.
        stop_ids: An answer ends with the first of these tokens, which it includes.
        first_row: The number of the first prompt. Rows with different numbers draw different random numbers.
        micro_rows: How many consecutive prompts are decoded as one batch. It changes the logits by rounding.
        between_tokens: Called on every rank before each round. It may raise, on all ranks together, to give up.
    """
    group, grid, sampling = model.group, replace(model.grid, context=1), sampling or Sampling()
    with group.together() as vote:
        rows = _checked(prompts, model.module)
        if type(micro_rows) is not int or micro_rows < 1:
            raise InputError(f"micro_rows must be a positive integer, not {micro_rows!r}")
        vote.value = xxhash.xxh3_64_hexdigest(repr((rows, sampling, sorted(stop_ids), first_row, micro_rows)).encode())
    vote.agreed("the prompts and settings to generate from")

    if micro_rows > 1 and len(set(map(len, rows))) > 1 and not is_packable(model.module):
        micro_rows = 1  # A recurrence or a convolution would read the padding.
    answers: list[list[int]] = []
    with torch.no_grad(), evaluating(model.module), model.rounds.fixed_weights():
        for first in range(0, len(rows), micro_rows * grid.data_ranks):
            start = first + grid.turn(group.rank, 0) * micro_rows
            decoder = _Decoder(model, rows[start : start + micro_rows], first_row + start, sampling, stop_ids)
            while any(group.gather(bool(decoder.unfinished))):
                between_tokens()
                decoder.advance()
            by_turn = {grid.turn(rank, 0): theirs for rank, theirs in enumerate(group.gather(decoder.answers))}
            answers += [answer for turn in sorted(by_turn) for answer in by_turn[turn]]
    return answers


def _checked(prompts: Sequence[Sequence[int]], module: Any) -> list[list[int]]:
    vocabulary, limit = module.config.get_text_config().vocab_size, position_limit(module) or math.inf
    try:
        rows = [[operator.index(token) for token in prompt] for prompt in prompts]
    except TypeError:
        raise InputError("each prompt must be a list of token ids") from None
    for number, row in enumerate(rows):
        if not row or not 0 <= min(row) <= max(row) < vocabulary:
            raise InputError(f"prompt {number} is empty, or has a token outside the vocabulary of {vocabulary}")
        if len(row) >= limit:
            raise InputError(f"prompt {number} has {len(row)} tokens, and the model has {limit} positions")
    return rows


class _Decoder:
    """One microbatch of prompts, padded on the left. With none, the rank only takes part in the others' rounds."""

    def __init__(
        self,
        model: ShardedModel,
        prompts: list[list[int]],
        first_row: int,
        sampling: Sampling,
        stop_ids: Collection[int],
    ) -> None:
        self._model, self._first_row, self._sampling, self._stop_ids = model, first_row, sampling, stop_ids
        self.answers: list[list[int]] = [[] for _ in prompts]
        self.unfinished = set(range(len(prompts)))
        length, self._limit = max(map(len, prompts), default=0), position_limit(model.module) or math.inf
        self._tokens = torch.tensor([[0] * (length - len(prompt)) + prompt for prompt in prompts], dtype=torch.int64)
        self._padding = torch.tensor([length - len(prompt) for prompt in prompts], dtype=torch.int64)
        accepted = inspect.signature(type(model.module).forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in accepted), None)
        self._cache: Any = None
        reset_rotaries(model.module)

    def advance(self) -> None:
        """Collective. Run one round, which adds a token to each unfinished answer."""
        if not self.unfinished:
            self._model.idle()
            return
        logits, chosen = download(self._last_logits()), [0] * len(self.answers)
        for index in sorted(self.unfinished):
            answer = self.answers[index]
            chosen[index] = self._sampling.choose(logits[index], self._first_row + index, len(answer))
            answer.append(chosen[index])
            full = len(answer) == self._sampling.max_new_tokens or self._tokens.shape[1] + 1 >= self._limit
            if full or answer[-1] in self._stop_ids:
                self.unfinished.remove(index)
        self._tokens = torch.cat([self._tokens, torch.tensor(chosen)[:, None]], dim=1)

    def _last_logits(self) -> Tensor:
        """A model that keeps no cache runs on the whole sequence each time."""
        (rows, length), device = self._tokens.shape, self._model.group.device
        new = length if self._cache is None else 1
        inputs: dict[str, Any] = {"use_cache": self._cache_name is not None}
        if self._cache_name and self._cache is not None:
            inputs[self._cache_name] = self._cache
        if self._padding.any():
            positions = torch.arange(length) - self._padding[:, None]
            inputs["attention_mask"] = upload((positions >= 0).long(), device)
            inputs["position_ids"] = upload(positions[:, -new:].clamp(min=0), device)
        ids = upload(self._tokens[:, -new:].contiguous(), device)
        with language_model_pass(self._model, ids, **inputs) as output:
            self._cache = output.get(self._cache_name) if self._cache_name else None
            return logits_at(output.logits, ids.shape, upload(torch.arange(1, rows + 1) * new - 1, device)).rows(
                slice(None)
            )
