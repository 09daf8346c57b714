"""`shieldkit demo`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from shieldkit.cli.arguments import AsJson, Seed
from shieldkit.cli.output import print_json, print_table, printable
from shieldkit.demo import STEPS, cliff_scene


def demo(
    out: Annotated[Path, typer.Option(help="The folder for the log.")] = Path("shieldkit-demo"),
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Drive a reckless controller along a cliff, bare and then shielded."""
    scene = cliff_scene(out, seed)
    if as_json:
        print_json(scene)
        return
    print(f"A controller heads straight for the goal on CliffWalking-v1, for {STEPS:,} steps.\n")
    keys = ("falls", "episodes", "mean_return", "interventions")
    print_table(
        [[run, *(scene[run][key] for key in keys)] for run in ("bare", "shielded")],
        header=["", *(key.replace("_", " ") for key in keys)],
    )
    print(f"\nThe first block:\n  {scene['explained']}\n")
    print(f"Every block is in {printable(scene['audit'])}")
