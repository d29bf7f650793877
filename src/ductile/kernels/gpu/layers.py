"""The kernels for `kernels.layers`."""

from ductile.kernels.gpu.rowwise.choices import combine, sum_of_choices
from ductile.kernels.gpu.rowwise.gate import swiglu
from ductile.kernels.gpu.rowwise.norm import rms_norm
from ductile.kernels.gpu.rowwise.rotary import rotate

__all__ = ["combine", "rms_norm", "rotate", "sum_of_choices", "swiglu"]
