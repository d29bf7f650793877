"""Randomness that depends on what is drawn, never on which rank draws it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import xxhash


def derive_seed(*key: int | str) -> int:
    return xxhash.xxh3_64_intdigest(json.dumps(key).encode())


@contextmanager
def seeded(device: torch.device, *key: int | str) -> Iterator[None]:
    """Draw from a stream of this key, and leave the device's own stream where it was."""
    generator = torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]
    state = generator.get_state()
    generator.manual_seed(derive_seed(*key))
    try:
        yield
    finally:
        generator.set_state(state)


def seed_microbatch(seed: int, step: int, microbatch: int) -> None:
    """Seed torch's generators before a microbatch's forward, so that its dropout is the same on any rank."""
    derived = derive_seed("microbatch", seed, step, microbatch)
    torch.default_generator.manual_seed(derived)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(derived)
