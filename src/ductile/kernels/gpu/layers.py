"""The kernels for `kernels.layers`."""

from ductile.kernels.gpu.choices import combine, sum_of_choices
from ductile.kernels.gpu.gate import swiglu
from ductile.kernels.gpu.norm import rms_norm
from ductile.kernels.gpu.rotary import rotate

__all__ = ["combine", "rms_norm", "rotate", "sum_of_choices", "swiglu"]
