"""The settings that trade time for device memory. They are part of the layout, so none of them changes a bit."""

from typing import Literal

Recompute = Literal[False, "selective", True, "offload"]
"""What a unit keeps for backward, from the most to the least."""

Offload = Literal["none", "optimizer", "all"]
"""Which state lives in host memory, from the least to the most."""
