"""Where a simulator's arrays live: in NumPy, or in torch on a device."""

from __future__ import annotations

from typing import Any

import numpy as np

from shieldkit.errors import ConfigError
from shieldkit.spaces import tensors
from shieldkit.spaces.devices import has_float64, torch_device
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array


class Device:
    """An array API namespace `xp`, with a device in it. None means NumPy, and loads no torch."""

    def __init__(self, name: Any = None) -> None:
        self.name = name
        self.xp: Any = np
        if name is not None:
            self.name = torch_device(name)
            if not has_float64(self.name):
                raise ConfigError(
                    f"the warehouse needs float64, which the device {show(name)} lacks; leave the "
                    "device out for NumPy arrays, or pass 'cpu' for tensors"
                )
            self.xp = tensors.namespace(self.put(np.zeros(1)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (self.name,)

    def put(self, array: Any, dtype: Any = None) -> Any:
        """Return an array on this device. It may share memory with the one given."""
        placed = tensors.moved(tensors.as_array(array), self.name)
        return placed if dtype is None else self.xp.asarray(placed, dtype=dtype, device=self.name)

    def copy(self, array: Any) -> Any:
        """Return a copy of an array that is on this device."""
        return self.xp.asarray(array, copy=True, device=self.name)

    def get(self, array: Any) -> Array:
        """Return a NumPy array. It may share memory with the one given."""
        host: Array = tensors.moved(array, None)
        return host
