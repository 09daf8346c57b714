"""`shieldkit record`."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from shieldkit.cli.arguments import AsJson, EnvArguments, EnvId, Policy, Seed, load_policy, make_env
from shieldkit.cli.output import print_json, print_table, progress
from shieldkit.transitions.recorder import record as record_steps
from shieldkit.wrappers import wrap


def record(
    out: Annotated[Path, typer.Argument(help="The npz file to write.")],
    env_id: EnvId,
    env_arguments: EnvArguments = None,
    policy: Policy = "random",
    steps: Annotated[int, typer.Option(min=1, help="How many steps to log.")] = 10_000,
    explore: Annotated[
        float, typer.Option(min=0, max=1, help="The share of actions to replace by random ones.")
    ] = 0.0,
    shield: Annotated[Path | None, typer.Option(help="Record under this TOML's shield.")] = None,
    seed: Seed = 0,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing file.")] = False,
    as_json: AsJson = False,
) -> None:
    """Log a policy's steps, to fit a model to."""
    if out.expanduser().exists() and not force:
        raise typer.BadParameter(f"{out} exists; choose another name, or give --force")
    with closing(make_env(env_id, env_arguments)) as bare:
        controller = load_policy(policy, bare, seed)
        env = bare if shield is None else wrap(bare, shield, penalty=0.0)
        with closing(env), progress(env_id, steps) as advance:
            log = record_steps(env, controller, steps, seed, explore, progress=advance)
    log.save(out)
    figures = {
        "log": str(out),
        "steps": len(log),
        "episodes": log.episode_count,
        "terminated": int(log.terminated.sum()),
        "total_reward": float(log.rewards.sum()),
    }
    if as_json:
        print_json(figures)
    else:
        print_table((key.replace("_", " "), value) for key, value in figures.items())
