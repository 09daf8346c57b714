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
    from shieldkit.demo import cliff, point_mass
    from shieldkit.demo import warehouse as fleet

    scenes = {
        "cliff": (
            f"On a cliff, a controller heads straight for the goal for {cliff.STEPS:,} steps.",
            cliff.cliff_scene,
            ("falls", "episodes", "mean_return", "interventions"),
        ),
        "point_mass": (
            f"A pilot flies blind among eight discs for {point_mass.STEPS:,} steps. "
            "Avoid is told only how it moves, and what a crash is.",
            point_mass.point_mass_scene,
            ("crashes", "waypoints", "interventions"),
        ),
        "warehouse": (
            f"In a warehouse, {fleet.TAXIS} taxis race to their orders for {fleet.STEPS} steps.",
            fleet.warehouse_scene,
            ("crashes", "deliveries", "moves", "changed_moves"),
        ),
    }
    if as_json:
        print_json({name: run(out, seed) for name, (_, run, _) in scenes.items()})
        return
    for introduction, run, keys in scenes.values():
        print(introduction, flush=True)
        _show(run(out, seed), *keys)
        print()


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
