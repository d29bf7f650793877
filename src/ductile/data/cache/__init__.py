"""The on-disk cache of tokenised data.

`entries` builds and opens its entries, `usage` shows other hosts which of them a job is using, and `pruning` lists and
deletes them. No part relies on a lock for its correctness, since on a network file system a lock may exclude nobody.
"""

from ductile.data.cache.entries import Cache, default_folder, open_cache

__all__ = ["Cache", "default_folder", "open_cache"]
