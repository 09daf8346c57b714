"""`shieldkit fit`. It loads no model code until it runs."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from shieldkit import Transitions
from shieldkit.cli.arguments import AsJson, EnvArguments, keywords, make_env
from shieldkit.cli.output import print_json, progress
from shieldkit.config.imports import import_callable
from shieldkit.config.options import validate
from shieldkit.errors import suggest

_KINDS = ("learned_linear", "dvae")


def _fit_learned_linear(
    log: Transitions, cost: Any, miss_rate: float | None, seed: int, device: str
) -> Any:
    from shieldkit_plugins.constraints.learned_linear.constraint import UPDATES, LearnedLinear

    rate = 0.001 if miss_rate is None else miss_rate
    with progress("fitting", UPDATES) as advance:
        return LearnedLinear.fit(log, cost, rate, seed, device=device, progress=advance)


def _fit_dvae(log: Transitions, given: dict[str, Any], seed: int, device: str) -> Any:
    from shieldkit_plugins.models.dvae.model import DVAE
    from shieldkit_plugins.models.dvae.settings import DVAESettings

    settings = validate(DVAESettings, given, Path.cwd(), "--set: ").model_dump()
    with progress("fitting") as advance:
        return DVAE.fit(log, seed, device, progress=advance, **settings)


def _columns(meaning: str, metavar: str = "COLUMN") -> Any:
    return typer.Option(metavar=metavar, help=f"For a table: {meaning}.")


def fit(
    logs: Annotated[list[Path], typer.Argument(help="Logs: npz files, or CSV tables.")],
    out: Annotated[Path, typer.Option(help="The safetensors file to write.")],
    cost: Annotated[
        str | None, typer.Option(help="module:attribute of cost(observations); <= 0 is safe.")
    ] = None,
    kind: Annotated[str, typer.Option(help=f"One of: {', '.join(_KINDS)}.")] = "learned_linear",
    miss_rate: Annotated[
        float | None, typer.Option(help="The share of steps that may exceed the margin: 0.001.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the split and the training.")] = 0,
    device: Annotated[str, typer.Option(help="cpu, cuda or auto.")] = "cpu",
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="For a dvae: a setting; repeatable."),
    ] = None,
    observation: Annotated[str | None, _columns("the columns observed", "A,B")] = None,
    action: Annotated[str | None, _columns("the columns of the action", "A,B")] = None,
    next_observation: Annotated[str | None, _columns("the outcome, if rows hold it", "A,B")] = None,
    episode: Annotated[str | None, _columns("the label of each run")] = None,
    time: Annotated[str | None, _columns("numbers or ISO dates, to sort by")] = None,
    reward: Annotated[str | None, _columns("what the action earned")] = None,
    terminated: Annotated[str | None, _columns("whether it ended the episode")] = None,
    truncated: Annotated[str | None, _columns("whether the episode was cut short")] = None,
    decimal: Annotated[str, typer.Option(help="For a table: its decimal mark.")] = ".",
    env_id: Annotated[
        str | None, typer.Option("--env", help="Take the spaces from this env.")
    ] = None,
    env_arguments: EnvArguments = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing file.")] = False,
    as_json: AsJson = False,
) -> None:
    """Fit a model to logged steps, and report its quality on held-out episodes."""
    if kind not in _KINDS:
        raise typer.BadParameter(f"unknown kind {kind!r}; {suggest(kind, _KINDS)}")
    out, logs = out.expanduser(), [log.expanduser() for log in logs]
    if out.exists() and any(log.exists() and out.samefile(log) for log in logs):
        raise typer.BadParameter(f"{out} is one of the logs; choose another name for the model")
    if out.exists() and not force:
        raise typer.BadParameter(f"{out} exists; choose another name, or give --force")
    function = None if cost is None else import_callable(cost, Path.cwd())
    table: dict[str, Any] = {
        "observation": _names(observation),
        "action": _names(action),
        "next_observation": _names(next_observation),
        "episode": episode,
        "time": time,
        "reward": reward,
        "terminated": terminated,
        "truncated": truncated,
        "decimal": decimal,
    }
    spaces = {}
    if env_id is not None:
        with closing(make_env(env_id, env_arguments)) as env:
            spaces = {"observation_space": env.observation_space, "action_space": env.action_space}

    log = Transitions.concatenate(_read(path, table, spaces) for path in logs)
    if kind == "dvae":
        if cost is not None or miss_rate is not None:
            raise typer.BadParameter(
                "a dvae takes no --cost or --miss-rate; its shield's config does"
            )
        model = _fit_dvae(log, keywords(settings, "--set"), seed, device)
    elif function is None:
        raise typer.BadParameter("learned_linear needs --cost module:attribute")
    elif settings:
        raise typer.BadParameter("--set is for --kind dvae")
    else:
        model = _fit_learned_linear(log, function, miss_rate, seed, device)
    model.save(out)
    if as_json:
        print_json({"file": str(out), "kind": kind, **model.report.as_dict()})
    else:
        print(model.report)


def _names(text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def _read(path: Path, table: dict[str, Any], spaces: dict[str, Any]) -> Transitions:
    named = table["observation"] and table["action"]
    if path.suffix.lower() == ".npz" or not (named or path.suffix.lower() in (".csv", ".tsv")):
        return Transitions.load(path, **spaces)
    if not named:
        raise typer.BadParameter(f"name the columns of {path} with --observation and --action")
    return Transitions.from_table(path, **table, **spaces)
