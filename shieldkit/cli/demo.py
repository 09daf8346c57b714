"""`shieldkit demo`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from shieldkit.cli.arguments import AsJson, Seed
from shieldkit.cli.output import print_json, print_table, printable


def demo(
    out: Annotated[Path, typer.Option(help="The folder for the logs.")] = Path("shieldkit-demo"),
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Run reckless controllers, bare and then shielded."""
    from shieldkit import demo as cliff
    from shieldkit.envs.warehouse import scene as fleet

    if as_json:
        scenes = {"cliff": cliff.cliff_scene, "warehouse": fleet.warehouse_scene}
        print_json({name: scene(out, seed) for name, scene in scenes.items()})
        return
    print(
        f"On CliffWalking-v1, a controller heads straight for the goal for {cliff.STEPS:,} steps."
    )
    _show(cliff.cliff_scene(out, seed), "falls", "episodes", "mean_return", "interventions")
    print(f"\nIn a warehouse, {fleet.TAXIS} taxis race to their orders for {fleet.STEPS} steps.")
    _show(fleet.warehouse_scene(out, seed), "crashes", "deliveries", "moves", "changed_moves")


def _show(scene: dict[str, Any], *keys: str) -> None:
    print()
    print_table(
        [[run, *(scene[run][key] for key in keys)] for run in ("bare", "shielded")],
        header=["", *(key.replace("_", " ") for key in keys)],
    )
    print(f"\nThe first block: {scene['explained']}")
    print(f"Every block is in {printable(scene['audit'])}", flush=True)
    if "report" in scene:
        print(f"A report of them is in {printable(scene['report'])}", flush=True)
