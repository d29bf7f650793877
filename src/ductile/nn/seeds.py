"""Randomness that depends on what is drawn, never on which rank draws it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import xxhash

from ductile.transport.device import generator_of, seed_generators


def derive_seed(*key: int | str) -> int:
    return xxhash.xxh3_64_intdigest(json.dumps(key).encode())


@contextmanager
def seeded(device: torch.device, *key: int | str) -> Iterator[None]:
    """Seed the device's generator from `key` inside this context, and restore its state afterwards."""
    generator = generator_of(device)
    state = generator.get_state()
    generator.manual_seed(derive_seed(*key))
    try:
        yield
    finally:
        generator.set_state(state)


def seed_microbatch(seed: int, step: int, microbatch: int) -> None:
    """Seed torch's generators before a microbatch's forward, so that its dropout is the same on any rank."""
    seed_generators(derive_seed("microbatch", seed, step, microbatch))
