"""Judging a cost at full precision, whatever torch has been told. Nothing here loads torch.

Under autocast, TF32 or a lower `float32_matmul_precision`, a product keeps about three digits:
1.0004 passes for 1. cuDNN's convolutions use TF32 unless they are told not to.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


class _FullProducts:
    """Holds float32 products at full precision while any thread is inside, for the whole process.

    Attributes:
        needed: Whether the precision has ever been lower. While it is held, torch cannot tell.
    """

    def __init__(self) -> None:
        self.needed = False
        self._lock, self._inside, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        torch = sys.modules["torch"]
        with self._lock:
            matmul, cudnn = _matmul_precision(torch), _cudnn_tf32(torch)
            self.needed |= matmul != "highest" or cudnn is not False
            # Torch has two spellings and refuses a mix, so this uses the caller's own.
            if matmul is None:
                self._hold(torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
            elif matmul != "highest":
                self._undo.callback(torch.set_float32_matmul_precision, matmul)
                torch.set_float32_matmul_precision("highest")
            if cudnn is None:
                self._hold(torch.backends.cudnn.conv, torch.backends.cudnn.rnn)
            elif cudnn:
                self._undo.callback(setattr, torch.backends.cudnn, "allow_tf32", True)
                torch.backends.cudnn.allow_tf32 = False
            self._inside += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._undo.close()

    def _hold(self, *back_ends: Any) -> None:
        for back_end in back_ends:
            if (own := back_end.fp32_precision) not in ("ieee", "none"):
                self._undo.callback(setattr, back_end, "fp32_precision", own)
                back_end.fp32_precision = "ieee"


_FULL_PRODUCTS = _FullProducts()


def is_reduced() -> bool:
    """Return whether the caller may have lowered the precision of products."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    for device_type in _device_types(torch):
        if torch.is_autocast_enabled(device_type):
            return True
    lowered = _matmul_precision(torch) != "highest" or _cudnn_tf32(torch) is not False
    return lowered or _FULL_PRODUCTS.needed


def in_full(function: Callable[..., T], *arguments: Any) -> T:
    torch = sys.modules["torch"]
    with ExitStack() as stack:
        for device_type in filter(torch.is_autocast_enabled, _device_types(torch)):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        stack.enter_context(_FULL_PRODUCTS)
        return function(*arguments)


def _matmul_precision(torch: Any) -> Any:
    """Return torch's one setting, or None if the caller has set a back end's `fp32_precision`."""
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:
        return None


def _cudnn_tf32(torch: Any) -> Any:
    """Return whether cuDNN is in use with TF32, or None if the caller has set `fp32_precision`."""
    try:
        return torch.cuda.is_initialized() and torch.backends.cudnn.allow_tf32
    except RuntimeError:
        return None


@cache
def _device_types(torch: Any) -> tuple[str, ...]:
    try:
        accelerator = torch.accelerator.current_accelerator()
    except RuntimeError:  # how torch 2.6 says that it was built for none
        accelerator = None
    return ("cpu",) if accelerator is None else ("cpu", accelerator.type)
