"""The one place that counts on how the C library hands out memory.

glibc returns the arrays of each large batch to the system, and faulting their pages in again
doubles the time of the next. Once it has freed one large block, it keeps twice that size for reuse
(see `M_MMAP_THRESHOLD` in mallopt(3)). With any other allocator this has no effect.
"""

from functools import cache

import numpy as np

#: The batches from this many rows on are worth it.
LARGE_BATCH = 512
_BLOCK_BYTES = 30 * 2**20  # glibc adapts to blocks of up to 32 MiB


@cache
def keep_freed_memory() -> None:
    """Free one large block, which was never touched and so has cost no memory."""
    np.empty(_BLOCK_BYTES, np.uint8)
