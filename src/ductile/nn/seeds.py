"""Randomness that depends on what is drawn, never on which rank draws it."""

import json

import torch
import xxhash


def derive_seed(*key: int | str) -> int:
    return xxhash.xxh3_64_intdigest(json.dumps(key).encode())


def seed_microbatch(seed: int, step: int, microbatch: int) -> None:
    """Seed torch's generators before a microbatch's forward, so that its dropout is the same on any rank."""
    derived = derive_seed("microbatch", seed, step, microbatch)
    torch.default_generator.manual_seed(derived)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(derived)
