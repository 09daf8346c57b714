"""The few things that NumPy arrays and torch tensors do not do alike. Nothing here loads torch.

A *device* is a `torch.device`, or None for NumPy.
"""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

import numpy as np
from numpy import ndarray


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def device_of(array: Any) -> Any:
    return None if type(array) is ndarray or not is_tensor(array) else array.device


def namespace(array: Any) -> Any:
    """Return the array API namespace that works on `array`."""
    if device_of(array) is None:
        return np
    from array_api_compat import torch

    return torch


def moved(value: Any, device: Any) -> Any:
    """Return an array of numbers on `device`, perhaps sharing its memory. Leave anything else."""
    if type(value) is ndarray:
        if device is None or value.dtype.kind not in "fiub":
            return value
        # A copy, since torch takes neither read-only nor reversed arrays.
        return sent(sys.modules["torch"].from_numpy(value.copy()), device)
    if not is_tensor(value):
        return value
    value = detached(value)
    if device is not None:
        return value.to(device)
    return (value.float() if value.dtype == sys.modules["torch"].bfloat16 else value).cpu().numpy()


def sent(tensor: Any, device: Any) -> Any:
    """Return a tensor of ordinary host memory on `device`, without waiting for a GPU's queue.

    CUDA has read such memory by the time that the call returns. Other devices may not have.
    """
    device_type = _type_of(device)
    return tensor if device_type == "cpu" else tensor.to(device, non_blocking=device_type == "cuda")


@cache  # torch builds the string anew at each reading
def _type_of(device: Any) -> Any:
    return getattr(device, "type", device)


def detached(tensor: Any) -> Any:
    """Return a tensor without its gradient. It shares memory, and may be the same object."""
    return tensor.detach() if tensor.requires_grad else tensor


def viewed(array: Any) -> Any:
    """Return a tensor in the CPU's memory as NumPy, which is far quicker on a few numbers."""
    if type(array) is ndarray or not (is_tensor(array) and array.is_cpu):
        return array
    return array if array.dtype == sys.modules["torch"].bfloat16 else array.numpy(force=True)


def beside(value: Any, other: Any) -> Any:
    """Return `value` where `other` is."""
    if type(value) is type(other) is ndarray:
        return value
    return moved(value, device_of(other))


def cast(array: Any, dtype: Any) -> Any:
    """Return a copy with this NumPy dtype."""
    if type(array) is ndarray or not is_tensor(array):
        return array.astype(dtype)
    return array.to(getattr(sys.modules["torch"], np.dtype(dtype).name), copy=True)


def kind(array: Any) -> str:
    """Return NumPy's letter for the dtype's kind."""
    if type(array) is ndarray or not is_tensor(array):
        letter: str = array.dtype.kind
        return letter
    dtype = array.dtype
    if dtype == sys.modules["torch"].bool:
        return "b"
    return "f" if dtype.is_floating_point else "c" if dtype.is_complex else "i"


def as_array(value: Any) -> Any:
    """Return a tensor as it is, without its gradient, and anything else as a NumPy array."""
    if type(value) is ndarray:
        return value
    return np.asarray(value) if device_of(value) is None else detached(value)
