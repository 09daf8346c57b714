"""`shieldkit run`."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from shieldkit.audit.options import Audit
from shieldkit.cli.arguments import (
    AsJson,
    ConfigFile,
    EnvArguments,
    EnvId,
    Policy,
    Seed,
    load_policy,
    make_env,
)
from shieldkit.cli.output import print_json, print_table, progress
from shieldkit.config.shield_config import load_config
from shieldkit.rollout import Returns, rollout
from shieldkit.wrappers import wrap


def run(
    config: ConfigFile,
    env_id: EnvId,
    env_arguments: EnvArguments = None,
    policy: Policy = "random",
    steps: Annotated[int, typer.Option(min=1, help="How many steps to take.")] = 10_000,
    seed: Seed = 0,
    audit: Annotated[Path | None, typer.Option(help="Log to this file.")] = None,
    every_step: Annotated[bool, typer.Option("--every-step", help="Log passes too.")] = False,
    shadow: Annotated[bool, typer.Option("--shadow", help="Report, but block nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Run a policy in an environment under a shield, and count what happens."""
    loaded = load_config(config)
    options: dict[str, Any] = {"shadow": True} if shadow else {}
    log = loaded.audit
    if audit is not None:
        log = Audit(audit) if log is None else replace(log, to=audit)
    if every_step:
        if log is None:
            raise typer.BadParameter("--every-step needs a log; give --audit FILE")
        log = replace(log, every_step=True)

    returns = Returns()
    with closing(make_env(env_id, env_arguments)) as bare:
        controller = load_policy(policy, bare, seed)
        env = wrap(bare, loaded, audit=log, penalty=0.0, **options)
        with env.shield, progress(env_id, steps) as advance:
            for step in rollout(env, controller, steps, seed):
                returns.add(step)
                if not returns.steps % 256:
                    advance(returns.steps)

    figures = returns.as_dict() | env.shield.stats.as_dict()
    if loaded.wrapper_options()["violation"] is None:
        figures["violations"] = None  # not counted, which is not the same as none
    figures["audit"] = None if log is None else str(log.to)
    if as_json:
        print_json(figures)
        return
    del figures["decisions"]
    rows: list[tuple[str, object]] = []
    for key, value in figures.items():
        if isinstance(value, dict):
            label = {"by_status": "status {}", "by_harm": "harm {}"}.get(key, "blocked by {}")
            rows += [(label.format(name), count) for name, count in value.items()]
        else:
            rows.append((key.replace("_", " "), value))
    print_table(rows)
