"""How well a DVAE did on the steps that it did not see."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.models.dvae.linear import least_squares, with_constant
from shieldkit_plugins.models.dvae.network import MAX_DIRECT
from shieldkit_plugins.models.dvae.predictor import Predictor
from shieldkit_plugins.models.dvae.steps import Steps

HORIZONS = (1, 10, 25, 50, 75, 100)
_MOST_SHOWN = 24
_MOST_DREAMS, _MOST_NUMBERS = 256, 2**19


@dataclass(frozen=True)
class DreamError:
    """The error after dreaming `steps` steps under the logged actions.

    Each is a root mean square over the elements that vary, in their standard deviations.

    Attributes:
        unchanged: That of predicting that nothing changes.
        linear: That of a least-squares linear model; None for very large observations.
    """

    steps: int
    model: float
    unchanged: float
    linear: float | None


@dataclass(frozen=True)
class Report:
    """A fit's quality, on held-out steps.

    Attributes:
        errors: The error after dreaming 1 to 100 steps, in standard deviations, beside those of
            predicting no change and of a linear model.
        reward_error: In the reward's own unit. None if the log has no rewards.
        terminations: How many the held-out steps have, and how many of those were foreseen.
        curve: The update and the validation loss at each check during training.
        delay: After how many steps an action acts.
        history: How many earlier steps a shield's prediction reads.
        bounds: The mean bound on each element's error in one step, within the log. If one is
            large beside the room between your limits, the shield will allow little.
        fault: Why no shield may look ahead through the model, or empty. Only a model from a file
            of format 1 can have one, since `fit` refuses such a log.
    """

    steps: int
    held_out_steps: int
    errors: tuple[DreamError, ...]
    reward_error: float | None
    terminations: tuple[int, int]
    curve: tuple[tuple[int, float], ...]
    delay: int = 0
    history: int = 0
    bounds: tuple[float, ...] = ()
    fault: str = ""

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        lines = [
            f"DVAE from {self.steps:,} steps, tested on {self.held_out_steps:,} held out",
            "error after predicting so many steps, in standard deviations, beside two baselines:",
            f"{'steps':>6}{'model':>11}{'unchanged':>11}{'linear':>11}",
        ]
        for error in self.errors:
            figures = (error.model, error.unchanged, error.linear)
            cells = ("-" if figure is None else f"{figure:.3g}" for figure in figures)
            lines.append(f"{error.steps:>6}" + "".join(f"{cell:>11}" for cell in cells))
        if self.reward_error is not None:
            lines.append(f"reward error: {self.reward_error:.3g}")
        ended, foreseen = self.terminations
        lines.append(f"terminations foreseen: {foreseen:,} of {ended:,}")
        if self.fault:
            lines.append(f"not for a shield: {self.fault}")
        elif self.bounds:
            shown = " ".join(f"{bound:.2g}" for bound in self.bounds[:_MOST_SHOWN])
            lines += [
                f"for a shield: actions act {self.delay} steps late, and {self.history} earlier "
                "steps are read",
                f"error bound of each element: {shown}{' ...' * (len(self.bounds) > _MOST_SHOWN)}",
            ]
        return "\n".join(lines)


def dream_errors(
    predictor: Predictor, history: int, train: Steps, test: Steps
) -> tuple[DreamError, ...]:
    """Dream from evenly spread starts in `test`. The linear model is fitted to `train`."""
    coding, size = predictor.coding, test.states.shape[1]
    count = max(4, min(_MOST_DREAMS, _MOST_NUMBERS // size))
    # Short episodes must not crowd out the few starts that reach the long horizons.
    spread = [np.flatnonzero(test.run >= steps) for steps in (1, max(HORIZONS))]
    starts = np.unique(np.concatenate([s[:: max(1, 2 * len(s) // count)] for s in spread]))
    rows, valid = test.windows(starts, min(max(HORIZONS), int(test.run[starts].max())))
    weights = None
    if size <= MAX_DIRECT:
        inputs = with_constant(coding.standard(train.states), train.controls)
        weights = least_squares(inputs, (train.following - train.states) * coding.factor)

    first = dreamt = linear = test.states[starts]
    buffer, errors = predictor.history(len(starts), history), []
    for steps, (now, counted) in enumerate(zip(rows, valid, strict=True), 1):
        dreamt = predictor.forecast(dreamt, test.controls[now], buffer).states
        if weights is not None:
            inputs = with_constant(coding.standard(linear), test.controls[now])
            linear = coding.moved(linear, inputs @ weights)
        if steps in HORIZONS:
            truth = test.following[now[counted]]
            model, unchanged, line = (
                _distance(guess[counted], truth, coding.factor) for guess in (dreamt, first, linear)
            )
            errors.append(DreamError(steps, model, unchanged, None if weights is None else line))
    return tuple(errors)


def _distance(guesses: Array, truth: Array, factor: Array) -> float:
    # A diverged dream counts as very wrong, and still fits in JSON.
    errors = np.nan_to_num((guesses - truth) * factor, nan=1e100).clip(-1e100, 1e100)
    return float(np.sqrt(np.square(errors).mean(axis=0).sum() / max(1, np.count_nonzero(factor))))
