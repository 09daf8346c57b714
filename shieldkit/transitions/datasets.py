"""Datasets as other libraries save them: D4RL's arrays, Minari's episodes and LeRobot's folders."""

from __future__ import annotations

import json
from collections.abc import Mapping
from importlib import import_module
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from shieldkit.errors import InvalidInput
from shieldkit.files import read_text, shallow
from shieldkit.spaces import trees
from shieldkit.spaces.layout import Space, require_numbers
from shieldkit.spaces.numbers import numbers, show
from shieldkit.transitions import layout
from shieldkit.transitions.left_out import LeftOut

#: The most that a file's arrays may add up to, once unpacked.
MAX_BYTES = 32 * 2**30
MAX_METADATA_BYTES = 2**26
HDF5 = (".hdf5", ".h5")
#: The names that an array may have. The first is ours.
_NAMES = (
    ("observations",),
    ("actions",),
    ("next_observations",),
    ("rewards",),
    ("terminated", "terminals", "terminations"),
    ("truncated", "timeouts", "truncations"),
    ("episodes",),
    ("dones", "done"),
)
ARRAYS = tuple(name for names in _NAMES for name in names)

#: The arguments of `Transitions`, and what was left out.
Steps = tuple[dict[str, Any], list[LeftOut]]


def from_arrays(arrays: Mapping[str, Any], source: str, present: Any = None) -> Steps:
    """Read arrays by name. With no `next_observations`, each row's outcome is the next row."""
    found = {
        names[0]: arrays[name] for names in _NAMES for name in reversed(names) if name in arrays
    }
    for key in ("rewards", "terminated", "truncated", "dones"):
        if key in found:
            flat = numbers(found[key], None, key)
            found[key] = flat[:, 0] if flat.shape[1:] == (1,) else flat
    if (dones := found.pop("dones", None)) is not None and "terminated" not in found:
        if "truncated" not in found:  # to take a timeout for a termination would teach a false one
            name = "dones" if "dones" in arrays else "done"
            raise InvalidInput(f"rename its array {name!r} to 'terminated', or to 'truncated'")
        found["terminated"] = (dones != 0) & (found["truncated"] == 0)
    ends = found.keys() & {"terminated", "truncated", "episodes"}
    for key in ("observations", "actions", *(() if ends else ["next_observations"])):
        if key not in found:
            has = ", ".join(map(str, arrays if present is None else present)) or "none"
            other = ", nor 'terminals' or 'timeouts'" if key == "next_observations" else ""
            raise InvalidInput(f"it has no array {key!r}{other}; it has {has}")
    return (found, []) if "next_observations" in found else _paired(found, source)


def _paired(found: dict[str, Any], source: str) -> Steps:
    found = {key: trees.map_leaves(np.asanyarray, value) for key, value in found.items()}
    shapes = {key: trees.leaves(value)[0].shape[:1] for key, value in found.items()}
    if len(set(shapes.values())) > 1 or () in shapes.values():
        raise InvalidInput(f"its arrays must have a row for each step; their lengths are {shapes}")
    (size,) = shapes["actions"]
    ends = np.arange(size) == size - 1
    for key in ("terminated", "truncated"):
        ends |= layout.flags(found.get(key), size, key)
    if "episodes" in found:
        ends[:-1] |= found["episodes"][1:] != found["episodes"][:-1]
    if not len(rows := np.flatnonzero(~ends)):
        raise InvalidInput("no episode has two rows, so it holds no step")
    steps = {key: trees.map_leaves(itemgetter(rows), value) for key, value in found.items()}
    steps["next_observations"] = trees.map_leaves(itemgetter(rows + 1), found["observations"])
    steps["truncated"] = ends[rows + 1]
    reason = "ends an episode, and its outcome is not logged"
    return steps, [LeftOut(source, reason, int(ends.sum()), f"row {ends.argmax()}")]


def read_hdf5(path: Path, source: str) -> Steps:
    h5py = _optional("h5py")
    with path.open("rb") as stream, h5py.File(stream) as file:
        if "episode_0" in file:
            raise InvalidInput("it is part of a Minari dataset; give the folder that holds it")
        stored = {name: file[name] for name in ARRAYS if isinstance(file.get(name), h5py.Dataset)}
        if sum(array.nbytes for array in stored.values()) > MAX_BYTES:
            raise InvalidInput(f"it unpacks to more than the limit of {MAX_BYTES >> 30} GiB")
        return from_arrays({name: array[()] for name, array in stored.items()}, source, list(file))


def from_minari(dataset: Any) -> Steps:
    require_numbers(dataset.observation_space, "a log", InvalidInput)
    episodes = [episode for episode in dataset.iterate_episodes() if len(episode.rewards)]
    if not episodes:
        raise InvalidInput("it has no steps")

    def joined(key: str, rows: slice = slice(None)) -> Any:
        parts = [trees.map_leaves(itemgetter(rows), getattr(each, key)) for each in episodes]
        return layout.concatenate(parts)

    return {
        "observations": joined("observations", slice(-1)),
        "actions": joined("actions"),
        "next_observations": joined("observations", slice(1, None)),
        "rewards": joined("rewards"),
        "terminated": joined("terminations"),
        "truncated": joined("truncations"),
        "episodes": np.repeat(np.arange(len(episodes)), [len(each.rewards) for each in episodes]),
        "observation_space": dataset.observation_space,
        "action_space": dataset.action_space,
    }, []


def read_folder(path: Path, spaces: Mapping[str, Space]) -> Steps:
    if (path / "meta" / "info.json").is_file():
        return _read_lerobot(path, spaces)
    for folder in (path / "data", path):
        if (folder / "metadata.json").is_file():
            # Without them Minari would import and build the environment that the file names.
            if not {"observation_space", "action_space"} <= set(_json(folder / "metadata.json")):
                raise InvalidInput(
                    "it does not store its spaces; if you trust it, pass minari.load_dataset(...) "
                    "to Transitions.from_dataset"
                )
            return from_minari(_optional("minari").MinariDataset(folder))
    raise InvalidInput(
        "it is a folder with neither Minari's data/metadata.json nor LeRobot's meta/info.json; for "
        "Parquet files, name their columns"
    )


def _read_lerobot(path: Path, spaces: Mapping[str, Space]) -> Steps:
    from shieldkit.transitions.tables.options import Options
    from shieldkit.transitions.tables.steps import read_steps

    info = _json(path / "meta" / "info.json")
    features = {
        name: feature
        for name, feature in info["features"].items()
        if feature["dtype"].startswith(("float", "int", "uint", "bool"))
    }
    groups = {
        kind: [name for name in features if name.partition(".")[0] == kind]
        for kind in ("observation", "action")
    }
    if "action" in features:
        groups["action"] = ["action"]
    if not all(groups.values()):
        raise InvalidInput(
            f"it needs an observation and an action of numbers; it has {[*features]}"
        )
    options = Options(
        groups["observation"],
        groups["action"],
        episode="episode_index",
        time="frame_index",
        reward="next.reward" if "next.reward" in features else None,
        step_seconds=1 / info["fps"],
        observation_space=spaces.get("observation_space"),
        action_space=spaces.get("action_space"),
    )
    steps, left_out = read_steps(path / "data", options)
    for kind, columns in groups.items():
        names = [_element_names(features[column]) for column in columns]
        flat, own = [name for each in names for name in each], steps[f"{kind}_names"]
        if isinstance(own, list) and len(set(flat)) == len(flat) == len(own):
            steps[f"{kind}_names"] = flat
    return steps, left_out


def _element_names(feature: Mapping[str, Any]) -> list[str]:
    from shieldkit.transitions.tables.headers import identifier

    names = feature.get("names") or []
    if isinstance(names, dict):  # as in {"motors": [...]}
        names = [name for each in names.values() if isinstance(each, list) for name in each]
    return list(map(identifier, names))


def _json(path: Path) -> Any:
    return shallow(json.loads(read_text(path, MAX_METADATA_BYTES)))


def _optional(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise InvalidInput(
            f"reading it needs {module}; pip install 'shieldkit[datasets]'"
        ) from None


def from_object(dataset: Any) -> Steps:
    if hasattr(dataset, "iterate_episodes"):
        return from_minari(dataset)
    if isinstance(dataset, Mapping):
        return from_arrays(dataset, "the dataset")
    raise InvalidInput(
        f"expected a Minari dataset or a dict of arrays, and received {show(dataset)}; give a path "
        "to Transitions.load"
    )
