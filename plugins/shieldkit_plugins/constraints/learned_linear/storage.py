"""A fit as a model file. The cost function is code, so it is not stored, only recognised."""

from __future__ import annotations

import os

import numpy as np
from pydantic import TypeAdapter

from shieldkit import InvalidInput
from shieldkit.audit.encoding import describe_space
from shieldkit.model_files import load_model, reading, save_model
from shieldkit.spaces.layout import Layout, from_numbered, numbered
from shieldkit.spaces.trees import Array
from shieldkit.transitions.layout import space_from
from shieldkit_plugins.constraints.learned_linear.fit import GROWTH, Fit, Settings
from shieldkit_plugins.constraints.learned_linear.report import Report
from shieldkit_plugins.constraints.learned_linear.signals import Cost, finite_signals

KIND = "learned_linear"
FORMAT = 2


def save_fit(path: str | os.PathLike[str], fit: Fit) -> None:
    arrays = {"table": fit.model} if isinstance(fit.model, np.ndarray) else fit.model._asdict()
    arrays |= numbered("probes", fit.probes)
    metadata = {
        "observation_space": describe_space(fit.observation_space),
        "action_space": describe_space(fit.action_space),
        "settings": fit.settings.model_dump(),
        "report": fit.report.as_dict(),
        "names": fit.names,
    }
    save_model(path, KIND, FORMAT, arrays | {"probe_signals": fit.probe_signals}, metadata)


def load_fit(path: str | os.PathLike[str], cost: Cost) -> Fit:
    _, version, arrays, metadata = load_model(path, KIND, FORMAT)
    with reading(path):
        observation_space = space_from(metadata["observation_space"])
        probes = from_numbered(observation_space, "probes", arrays)
        model: Gains | Array
        if "table" in arrays:
            model = arrays["table"]
        else:
            from shieldkit_plugins.constraints.learned_linear.gains import (  # loads numba
                Gains,
                covered_by,
            )

            if version == 1:  # it lacks the log's range, but its probes are rows from within that
                arrays["covered"] = covered_by(
                    Layout(observation_space, one_hot=True).flatten(probes)
                )
                arrays["margins"][3] = GROWTH
            model = Gains(*(arrays[name].astype(np.float64) for name in Gains._fields))
            model.require_consistent()
        fit = Fit(
            observation_space,
            space_from(metadata["action_space"]),
            model,
            TypeAdapter(Report).validate_python(metadata["report"]),
            Settings(**metadata["settings"]),
            probes,
            arrays["probe_signals"],
            dict(metadata.get("names", {})),
        )
    # The model predicts changes, so it still holds for a limit that has only been moved.
    now, then = finite_signals(cost, fit.probes), fit.probe_signals
    tolerance = 1e-5 * (np.abs(now).max() + np.abs(then).max(axis=0))
    if now.shape != then.shape or (np.ptp(now - then, axis=0) > tolerance).any():
        raise InvalidInput(
            f"{path} was fitted to another cost function; give that one, or fit again. Only a "
            "constant may be added to a signal"
        )
    return fit
