"""The device memory of real models' jobs, counted on the simulated device, beside what `ductile plan` estimates.

`python -m tests.gpu.footprint` prints the counts, and where the memory at each peak was allocated.
"""
