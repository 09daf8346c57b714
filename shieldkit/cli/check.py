"""`shieldkit check`."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from shieldkit import checking
from shieldkit.cli.arguments import (
    AsJson,
    ConfigFile,
    EnvArguments,
    EnvId,
    Seed,
    load_policy,
    make_env,
)
from shieldkit.cli.output import print_json, print_table, printable, progress
from shieldkit.config.imports import import_callable
from shieldkit.config.shield_config import load_config

Option = typer.Option
_LAST_STEPS = 20


def check(
    config: ConfigFile,
    env_id: EnvId,
    env_arguments: EnvArguments = None,
    violation: Annotated[
        str | None, Option(help="module:attribute that says whether a Step did harm.")
    ] = None,
    policy: Annotated[
        list[str] | None, Option(help="Also run a saved agent or module:attribute; repeatable.")
    ] = None,
    steps: Annotated[int, Option(min=1, help="Steps for each policy.")] = 5_000,
    episode_steps: Annotated[
        int | None, Option(min=1, help="Cut episodes here. The default is the time limit, or 500.")
    ] = None,
    max_risk: Annotated[
        float | None,
        Option(help="The acceptable chance of a violation in an episode, if not the constraints'."),
    ] = None,
    confidence: Annotated[float, Option(help="Of the bounds on that chance.")] = 0.95,
    bare: Annotated[
        bool,
        Option("--bare", help="Also run with only the action's bounds, to show that harm is seen."),
    ] = False,
    seed: Seed = 0,
    save: Annotated[Path | None, Option(help="Write the counterexample to this file.")] = None,
    replay: Annotated[Path | None, Option(help="Only replay this counterexample.")] = None,
    as_json: AsJson = False,
) -> None:
    """Test a shield with random and hostile policies. Exits with 1 on a finding."""
    if save is not None and (replay is not None or save.resolve() == config.resolve()):
        raise typer.BadParameter("--save needs a file of its own, and does not go with --replay")
    loaded = load_config(config)
    options = {} if violation is None else {"violation": import_callable(violation, Path.cwd())}
    with closing(make_env(env_id, env_arguments)) as env:
        if replay is not None:
            episode = checking.Counterexample.load(replay).replay(env, loaded, **options)
            _print_replay(episode, as_json)
            raise typer.Exit(int(bool(episode.troubles)))
        own = {name: load_policy(name, env, seed) for name in policy or [] if name != "random"}
        with progress(env_id) as advance:
            report = checking.check(
                env,
                loaded,
                steps=steps,
                seed=seed,
                policies=own,
                episode_steps=episode_steps,
                max_risk=max_risk,
                confidence=confidence,
                bare=bare,
                progress=advance,
                **options,
            )
    _print_report(report, as_json)
    if report.counterexample is not None:
        if save is not None:
            report.counterexample.save(save)
        if not as_json:
            how = "Add --save FILE to keep the counterexample; --replay FILE replays it."
            print(how if save is None else printable(f"Replay it with --replay {save}"))
    raise typer.Exit(int(not report.ok))


def _print_report(report: checking.Report, as_json: bool) -> None:
    if as_json:
        print_json(report.as_dict())
        return
    if report.runs:
        headings = {
            "policy": "policy",
            "steps": "steps",
            "episodes": "episodes",
            "mean_return": "mean return",
            "intervention_rate": "blocked",
            "dead_ends": "dead ends",
            "violating_episodes": "unsafe episodes",
            "risk_bound": f"risk at most ({report.confidence * 100:g}%)",
        }
        runs = [run.as_dict() for run in report.runs.values()]
        print_table([[run[key] for key in headings] for run in runs], list(headings.values()))
        print()
    for line in report.lines():
        print(printable(line))


def _print_replay(episode: checking.Episode, as_json: bool) -> None:
    header = ["step", "observation", "proposed", "executed", "status"]
    seen = [episode.start, *(step.next_observation for step in episode.steps)]
    rows = [
        [number, observation, decision.proposal, decision.action, decision.status.name.lower()]
        for number, (observation, decision) in enumerate(
            zip(seen, episode.decisions, strict=False), 1
        )
    ]
    troubles = [t._asdict() | {"step": t.step + 1} for t in episode.troubles]
    if as_json:
        steps = [dict(zip(header, row, strict=True)) for row in rows]
        print_json({"ok": not troubles, "troubles": troubles, "steps": steps})
        return
    if len(rows) > _LAST_STEPS:
        print(f"The last {_LAST_STEPS} of {len(rows):,} steps; --json gives all.")
    names = episode.names
    worded = [
        [n, names.observed(seen), names.acted(proposed), names.acted(executed), status]
        for n, seen, proposed, executed, status in rows[-_LAST_STEPS:]
    ]
    print_table(worded, header)
    print()
    for trouble in troubles[:_LAST_STEPS]:
        print(printable("step {step}: {kind}: {message}".format_map(trouble)))
    if not troubles:
        print("Nothing went wrong this time.")
