"""The one place that resolves and probes a torch device. Importing this loads no torch.

Code that makes tensors names their device and dtype, so that it does not depend on
`torch.set_default_device` or `torch.set_default_dtype`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from shieldkit.errors import ConfigError
from shieldkit.spaces.numbers import show

if TYPE_CHECKING:
    import torch

# What torch raises for a device depends on how it was built, and on the device.
_REFUSALS = (AssertionError, ImportError, RuntimeError, TypeError)


def torch_device(name: Any) -> torch.device:
    """Return a device that holds numbers. `"auto"` is CUDA if there is one, and else the CPU."""
    import torch

    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device("cpu" if name is None else name)
        torch.zeros(1, dtype=torch.float32, device=device).cpu()  # the copy fails for "meta"
    except _REFUSALS as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(
            f"torch cannot use the device {show(name)} ({reason}); give 'cpu', 'cuda' or 'auto'"
        ) from None
    return device


def has_float64(device: torch.device) -> bool:
    """Return whether a device computes in float64. Apple's GPUs, for one, do not."""
    import torch

    try:
        torch.zeros(1, dtype=torch.float64, device=device).add(1).cpu()
    except _REFUSALS:
        return False
    return True
