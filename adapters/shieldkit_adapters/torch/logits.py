"""Logits that give unsafe actions no probability."""

from __future__ import annotations

import math

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from shieldkit import InvalidInput, NoSafeAction, NotANumber
from shieldkit.spaces import tensors
from shieldkit.spaces.numbers import numbers, show


def mask_logits(logits: Tensor, mask: Tensor | ArrayLike, *, fallback: int | None = None) -> Tensor:
    """Return the logits with -inf for each unsafe action. Gradients reach the safe ones.

    The last axis is one choice. For `MultiDiscrete`, flatten the joint mask or mask each axis by
    itself. Take the entropy from `Categorical`, since `p * log p` written out is NaN at zero. With
    a bool mask, a usual call waits for the device once.

    Args:
        logits: Logits or Q-values [..., choices], on any device.
        mask: True or 1 where an action is safe, as from `Shield.mask`, with the same shape.
        fallback: The index that gets all the probability in a row with no safe action.

    Raises:
        NoSafeAction: A row has no safe action, and there is no fallback.
        NotANumber: A row's safe logits hold NaN or +inf, or are all -inf.

    Examples:
        >>> import torch
        >>> from shieldkit_adapters.torch import mask_logits
        >>> mask_logits(torch.tensor([1.0, 2.0, 3.0]), [True, True, False])
        tensor([1., 2., -inf])
    """
    if not (isinstance(logits, Tensor) and logits.is_floating_point() and any(logits.shape[-1:])):
        raise InvalidInput(
            f"mask_logits needs a float tensor [..., choices] as logits; received {show(logits)}"
        )
    safe = _as_bools(mask, logits)
    masked = torch.where(safe, logits, -math.inf)
    choices = logits.shape[-1]
    if fallback is not None and (type(fallback) is not int or not 0 <= fallback < choices):
        raise InvalidInput(
            f"mask_logits needs an index from 0 to {choices - 1} as fallback; received "
            f"{show(fallback)}"
        )
    # The maximum keeps NaN, so one look at the device finds every row that softmax would spoil.
    if math.isfinite(masked.detach().amax(-1).sum(dtype=torch.float32).item()):
        return masked
    if fallback is not None:
        chosen = torch.arange(choices, device=logits.device) == fallback
        masked = masked.masked_fill(chosen & ~safe.any(-1, keepdim=True), 0.0)
    usable = masked.detach().amax(-1).isfinite()
    if not usable.all():
        row = tuple((~usable).nonzero()[0].tolist())
        where = f" in row {', '.join(map(str, row))}" if row else ""
        if safe[row].any():
            raise NotANumber(
                f"mask_logits: the safe actions' logits{where} give no distribution: "
                f"{show(masked[row][safe[row]].tolist())}"
            )
        raise NoSafeAction(f"mask_logits: no action is safe{where}; pass fallback= to choose one")
    return masked


def _as_bools(mask: Tensor | ArrayLike, logits: Tensor) -> Tensor:
    given = mask if isinstance(mask, Tensor) else numbers(mask, None, "the mask")
    found: Tensor = tensors.moved(given, logits.device)
    if found.shape != logits.shape:
        raise InvalidInput(
            f"mask_logits needs a mask of the logits' shape {list(logits.shape)}; received shape "
            f"{list(found.shape)}"
        )
    if found.dtype == torch.bool:
        return found
    # An additive mask of 0 and -inf would otherwise be read the wrong way round.
    if ((found != 0) & (found != 1)).any():
        raise InvalidInput(f"mask_logits needs a mask of bools, or of 0 and 1: {show(given)}")
    return found == 1
