"""How well a fit did on the episodes that it did not see."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from shieldkit.spaces.trees import Array


@dataclass(frozen=True)
class SignalQuality:
    """One signal's figures. Sizes are root mean squares over steps, in the signal's own unit.

    Attributes:
        change: How much it moves in one step.
        error: How far the prediction is off. "Nothing changes" would score `change`.
        effect: How much of the change is the action's doing.
        margin: The mean margin that is added to the prediction.
        closest: Its highest value in the log. Between that and 0 the model extrapolates.
        unstoppable: Among the steps nearest its limit, the share in which it would rise under
            every action.
    """

    change: float
    error: float
    effect: float
    margin: float
    closest: float
    unstoppable: float


@dataclass(frozen=True)
class Report:
    """A fit's quality.

    Attributes:
        model: `"linear"` (constant gains), `"network"` or `"table"`.
        misses: Held-out steps on which some signal rose by more than prediction and margin. These
            steps also set the margin, so `LearnedLinear.miss_share` on a new log is the real test.
        signals: The figures of each signal.
        left_out: Steps that end an episode, and whose outcome may be a reset.
    """

    model: str
    steps: int
    held_out_steps: int
    miss_rate: float
    misses: int
    signals: tuple[SignalQuality, ...]
    left_out: int = 0

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        names = list(SignalQuality.__dataclass_fields__)
        lines = [
            f"{self.model} model from {self.steps:,} steps; {self.misses:,} misses in the "
            f"{self.held_out_steps:,} held out, at miss_rate={self.miss_rate:g}",
            "signal" + "".join(f"{name:>13}" for name in names),
        ]
        for index, signal in enumerate(self.signals):
            lines.append(f"{index:<6}" + "".join(f"{getattr(signal, n):>13.3g}" for n in names))
        if self.left_out:
            lines.append(f"{self.left_out:,} steps were left out, since they end an episode")
        return "\n".join(lines)


def root_mean_square(values: Array) -> Array:
    """Reduce [B, k] to [k]."""
    size: Array = np.sqrt(np.square(values).mean(axis=0))
    return size
