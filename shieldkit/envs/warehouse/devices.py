"""Where a simulator's arrays live: in NumPy, or in torch on a device."""

from __future__ import annotations

from typing import Any

import numpy as np

from shieldkit.errors import ConfigError
from shieldkit.spaces import tensors
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array


class Device:
    """An array API namespace `xp`, with a device in it. None means NumPy, and loads no torch."""

    def __init__(self, name: Any = None) -> None:
        self.name = name
        self.xp: Any = np
        if name is not None:
            import torch

            try:
                probe = torch.zeros(1, device=name)
                probe.cpu()  # the "meta" device holds no numbers
            except (AssertionError, ImportError, RuntimeError, TypeError) as error:
                raise ConfigError(
                    f"torch cannot use device {show(name)} ({str(error).splitlines()[0]}); leave "
                    'it out for NumPy arrays, or pass "cpu" for tensors'
                ) from None
            self.xp = tensors.namespace(probe)

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (self.name,)

    def put(self, array: Any, dtype: Any = None) -> Any:
        """Return an array on this device. It may share memory with the one given."""
        placed = tensors.moved(tensors.as_array(array), self.name)
        return placed if dtype is None else self.xp.asarray(placed, dtype=dtype)

    def get(self, array: Any) -> Array:
        """Return a NumPy array. It may share memory with the one given."""
        host: Array = tensors.moved(array, None)
        return host
