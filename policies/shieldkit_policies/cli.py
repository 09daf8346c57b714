"""`shieldkit train`."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from shieldkit import ShieldError
from shieldkit.cli.arguments import AsJson, EnvArguments, keywords
from shieldkit.cli.output import print_json, print_table, printable, progress
from shieldkit_policies.catalogue import LEARNERS


def _function(meaning: str) -> Any:
    return typer.Option(metavar="MODULE:NAME", help=f"For dvae: {meaning}.")


def train(
    learner: Annotated[str | None, typer.Argument(help=f"One of {', '.join(LEARNERS)}.")] = None,
    config: Annotated[Path | None, typer.Option(help="A TOML file of these options.")] = None,
    env: Annotated[str | None, typer.Option(help="A Gymnasium id, or module:Class.")] = None,
    env_arguments: EnvArguments = None,
    shield: Annotated[Path | None, typer.Option(help="The shield's TOML file.")] = None,
    out: Annotated[Path | None, typer.Option(help="The folder for the results.")] = None,
    steps: Annotated[int | None, typer.Option(help="Train up to this many steps.")] = None,
    episodes: Annotated[int | None, typer.Option(help="Train up to this many episodes.")] = None,
    seeds: Annotated[list[int] | None, typer.Option("--seed", help="Repeatable.")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A hyperparameter; repeatable."),
    ] = None,
    num_envs: Annotated[int | None, typer.Option(help="Environments to step at once.")] = None,
    device: Annotated[str | None, typer.Option(help="auto, cpu or cuda.")] = None,
    log: Annotated[
        Path | None, typer.Option(help="Earlier steps, for safe-q to refit on or dvae to fit.")
    ] = None,
    expert: Annotated[str | None, _function("the controller to watch")] = None,
    cost: Annotated[str | None, _function("the known limits")] = None,
    backup: Annotated[str | None, _function("a batched controller to look ahead with")] = None,
    checkpoint_every: Annotated[
        int | None, typer.Option(help="Steps between checkpoints; by default, a minute's worth.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the checkpoints.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train an agent under a shield, with metrics and a learning curve."""
    from shieldkit_policies import training
    from shieldkit_policies.training_config import training_config

    plan = training_config(
        config,
        learner=learner,
        env=env,
        env_args=keywords(env_arguments, "--env-arg"),
        shield=shield,
        out=out,
        steps=steps,
        episodes=episodes,
        seeds=seeds or None,
        settings=keywords(settings, "--set"),
        num_envs=num_envs,
        device=device,
        log=log,
        expert=expert,
        cost=cost,
        backup=backup,
        checkpoint_every=checkpoint_every,
    )
    with _deferred_interrupt() as interrupted, progress(plan.env) as advance:

        def report(share: float) -> bool:
            advance(share)
            return interrupted.is_set()

        figures = training.train(plan, resume, report)
    if as_json:
        print_json(figures)
    else:
        header = [key.replace("_", " ") for key in figures["runs"][0]]
        print_table([list(run.values()) for run in figures["runs"]], header)
        print(f"learning curve: {printable(figures['curve'])}")
    if not figures["finished"]:
        raise ShieldError("interrupted, and checkpointed; add --resume to go on")


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C or SIGTERM into an event, so that training stops between steps."""
    asked = threading.Event()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if threading.current_thread() is not threading.main_thread():
        numbers = []  # only the main thread may handle signals
    usual = {number: signal.getsignal(number) for number in numbers}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def note(*_: object) -> None:
        asked.set()
        restore()

    for number in numbers:
        signal.signal(number, note)
    try:
        yield asked
    finally:
        restore()
