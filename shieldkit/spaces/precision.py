"""Judging a cost at full precision, whatever torch has been told. Nothing here loads torch.

Under autocast, TF32 or a lower `float32_matmul_precision`, a product keeps about three digits:
1.0004 passes for 1.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


class _WithoutTF32:
    """Holds TF32 off while any thread is inside. It is one switch for the whole process.

    Attributes:
        needed: Whether it has ever been on. While it is held off, the switch cannot tell.
    """

    def __init__(self) -> None:
        self.needed = False
        self._lock, self._inside, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        torch = sys.modules["torch"]
        with self._lock:
            if _uses_tf32(torch):
                self.needed = True
                # Torch has two spellings and refuses a mix, so this uses the caller's own.
                try:
                    usual = torch.get_float32_matmul_precision()
                except RuntimeError:
                    usual = "highest"
                if usual != "highest":
                    self._undo.callback(torch.set_float32_matmul_precision, usual)
                    torch.set_float32_matmul_precision("highest")
                else:
                    matmul = torch.backends.cuda.matmul
                    self._undo.callback(setattr, matmul, "fp32_precision", "tf32")
                    matmul.fp32_precision = "ieee"
            self._inside += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._undo.close()


_WITHOUT_TF32 = _WithoutTF32()


def is_reduced() -> bool:
    """Return whether the caller may have lowered the precision of products."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    for device_type in _device_types(torch):
        if torch.is_autocast_enabled(device_type):
            return True
    try:
        loosened = torch.get_float32_matmul_precision() != "highest"
    except RuntimeError:  # it was set in the other spelling
        loosened = True
    return loosened or _WITHOUT_TF32.needed or (torch.cuda.is_initialized() and _uses_tf32(torch))


def in_full(function: Callable[..., T], *arguments: Any) -> T:
    torch = sys.modules["torch"]
    with ExitStack() as stack:
        for device_type in filter(torch.is_autocast_enabled, _device_types(torch)):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        stack.enter_context(_WITHOUT_TF32)
        return function(*arguments)


def _uses_tf32(torch: Any) -> bool:
    try:
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
    except AttributeError:  # before torch 2.9
        return bool(torch.backends.cuda.matmul.allow_tf32)


@cache
def _device_types(torch: Any) -> tuple[str, ...]:
    try:
        accelerator = torch.accelerator.current_accelerator()
    except RuntimeError:  # how torch 2.6 says that it was built for none
        accelerator = None
    return ("cpu",) if accelerator is None else ("cpu", accelerator.type)
