"""The files of an export, and writing them."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

import jinja2
import numpy as np

from shieldkit.errors import ConfigError
from shieldkit.export import printer
from shieldkit.export.formulas import Formulas
from shieldkit.export.plan import Plan
from shieldkit.export.recording import Recorded
from shieldkit.files import atomic_write
from shieldkit.spaces.labels import Label
from shieldkit.spaces.layout import Layout
from shieldkit.spaces.names import locate

_SIGNATURE = b"exported by shieldkit"
_OWN_NAME = re.compile(r"\b(shield|SHIELD)(?=_|\.[ch]\b)")
_MOST_ROWS = 64


def render(plan: Plan, recorded: Sequence[Recorded], name: str) -> dict[str, str]:
    """Return the text of each file, by its name."""
    formulas = Formulas(plan)
    generated, tables = _renamed(formulas.source(), name), _tables(plan)
    narrow = any(leaf.dtype == np.float32 for leaf in plan.observations.leaves.values())
    readme = "README.md" if name == "shield" else f"README_{name}.md"
    values = {
        "readme": readme,
        "plan": plan,
        "generated": generated,
        "recorded": recorded,
        "tables": tables,
        "exact": formulas.linear,
        "switches": plan.actions.switches,
        "tolerance": 1e-4 if narrow else 1e-7,  # a function may have worked in float32
        "version": version("shieldkit"),
        "mark": f"{zlib.crc32(ascii((generated, tables)).encode()) | 1:#010x}",
    }
    return {
        file: _templates(name).get_template(f"{template}.jinja").render(values)
        for template, file in {
            "shield.h": f"{name}.h",
            "shield.c": f"{name}.c",
            "self_test.c": f"{name}_test.c",
            "README.md": readme,
        }.items()
    }


def write(folder: Path, texts: dict[str, str]) -> list[Path]:
    """Write all the files before any takes its place, and replace only those of an export."""
    paths = [folder / file for file in texts]
    for path in paths:
        if path.exists() and not (path.is_file() and _SIGNATURE in _beginning(path)):
            raise ConfigError(f"{path} exists, and is not from an export; choose another folder")
    with ExitStack() as stack:  # so that a full disk leaves the last export whole
        for path, content in zip(paths, texts.values(), strict=True):
            file = stack.enter_context(atomic_write(path))
            file.write(content.encode())
            file.flush()
    return paths


def _renamed(code: str, name: str) -> str:
    return _OWN_NAME.sub(lambda found: name if found[1] == "shield" else name.upper(), code)


@lru_cache(8)
def _templates(name: str) -> jinja2.Environment:
    def load(template: str) -> str:
        # Users' text is put in afterwards, so it is neither renamed nor read as a template.
        code = _renamed((files(__package__) / "c" / template).read_text("utf-8"), name)
        return f"{{% raw %}}{code}{{% endraw %}}" if template.endswith(".c") else code

    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(load),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters.update(text=printer.text, listed=printer.listed)
    return templates


def _beginning(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(200)


def _tables(plan: Plan) -> dict[str, list[str]]:
    """Return the README's lists. They are code blocks, in which a name can do nothing."""
    names, parameters = plan.spaces.names, plan.spaces.names.parameters
    return {
        "Observation": list(_element_rows(plan.observations, names.observation)),
        "Action": list(_element_rows(plan.actions.layout, names.action)),
        "Constraints": [
            f"{k:<4}{'soft' if part.soft else 'hard'}  {part.name!r}"
            for k, part in enumerate(plan.parts)
        ],
        "Parameters that can be set": [
            f"{name!r} = {parameters[name]} {parameters.units[name]}".rstrip()
            for name in plan.memory.settable
        ],
    }


def _element_rows(layout: Layout, labels: Sequence[Label]) -> Iterator[str]:
    titles: dict[int, str] = {}
    for label in labels:
        if (found := locate(layout, label.place)) is not None:
            titles |= dict.fromkeys(found[1].ravel().tolist(), repr(label.title))
    for path, leaf in layout.leaves.items():
        columns, part = layout.columns[path], "".join(f"[{key!r}]" for key in path)
        kind = "whole" if np.dtype(leaf.dtype).kind != "f" else str(leaf.dtype)
        if columns.stop - columns.start > _MOST_ROWS:
            yield f"{columns.start} to {columns.stop - 1}  {kind}, {leaf.shape} in C order  {part}"
            continue
        for at in range(columns.start, columns.stop):
            low, high = layout.bounds[:, at]
            yield f"{at:<4}{kind:<9}{f'{low:g} to {high:g}':<20}{titles.get(at, part)}".rstrip()
