"""Sharded training that ends on the same bits on any number of ranks.

The public names are those in `__init__.pyi`. Each is imported on first use, so that the command starts without torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
