"""`shieldkit fit`. It loads no model code until it runs."""

from __future__ import annotations

import csv
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from shieldkit import Transitions
from shieldkit.cli.arguments import AsJson, EnvArguments, keywords, make_env
from shieldkit.cli.output import print_json, print_table, progress
from shieldkit.config.imports import import_callable
from shieldkit.config.options import validate
from shieldkit.errors import suggest
from shieldkit.spaces.labels import labels_of
from shieldkit.transitions.datasets import HDF5

_KINDS = ("learned_linear", "dvae")
_TABLES = (".csv", ".tsv", ".txt", ".parquet", ".pq", ".xlsx")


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


def _for_tables(meaning: str, metavar: str = "COLUMN") -> Any:
    return typer.Option(metavar=metavar, help=f"{meaning}.", rich_help_panel="For tables")


def fit(
    logs: Annotated[
        list[Path],
        typer.Argument(help="Tables (CSV, Parquet), npz or HDF5 files, Minari or LeRobot folders."),
    ],
    out: Annotated[Path | None, typer.Option(help="The safetensors file to write.")] = None,
    cost: Annotated[
        str | None, typer.Option(help="module:attribute of cost(observations); <= 0 is safe.")
    ] = None,
    kind: Annotated[
        str | None, typer.Option(help="learned_linear if there is a --cost, and else dvae.")
    ] = None,
    miss_rate: Annotated[
        float | None, typer.Option(help="The share of steps that may exceed the margin: 0.001.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the split and the training.")] = 0,
    device: Annotated[str, typer.Option(help="cpu, cuda or auto.")] = "cpu",
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="For a dvae: a setting; repeatable."),
    ] = None,
    observation: Annotated[str | None, _for_tables("The columns observed", "A,B")] = None,
    action: Annotated[str | None, _for_tables("The columns of the action", "A,B")] = None,
    next_observation: Annotated[
        str | None, _for_tables("The outcome, if rows hold it", "A,B")
    ] = None,
    episode: Annotated[str | None, _for_tables("The label of each run")] = None,
    time: Annotated[str | None, _for_tables("Times, or DATE,TIME. By default, any dates")] = None,
    reward: Annotated[str | None, _for_tables("What the action earned")] = None,
    terminated: Annotated[str | None, _for_tables("Whether it ended the episode")] = None,
    truncated: Annotated[str | None, _for_tables("Whether the episode was cut short")] = None,
    decimal: Annotated[str, _for_tables("The decimal mark", "MARK")] = ".",
    thousands: Annotated[str | None, _for_tables("The thousands mark", "MARK")] = None,
    encoding: Annotated[str, _for_tables("Of a CSV file", "NAME")] = "utf-8-sig",
    states: Annotated[
        list[str] | None,
        _for_tables("Words for 0, 1, ..., or WORD:NUMBER; repeatable", "COLUMN=A,B"),
    ] = None,
    sentinels: Annotated[
        str | None, _for_tables("Codes for a missing value, in place of the usual", "N,N")
    ] = None,
    time_format: Annotated[str | None, _for_tables("Such as '%d.%m.%Y %H:%M'", "FORMAT")] = None,
    timezone: Annotated[str | None, _for_tables("Such as Europe/Berlin", "ZONE")] = None,
    step_seconds: Annotated[str | None, _for_tables("The length of a step", "SECONDS")] = None,
    jitter: Annotated[float | None, _for_tables("How far an interval may be off", "SHARE")] = None,
    resample: Annotated[str | None, _for_tables("Make steps such as 15min", "STEP")] = None,
    max_gap: Annotated[str | None, _for_tables("The longest gap to resample over", "GAP")] = None,
    max_left_out: Annotated[float, _for_tables("Refuse more faulty rows than this", "SHARE")] = 0.5,
    env_id: Annotated[
        str | None, typer.Option("--env", help="Take the spaces from this env.")
    ] = None,
    env_arguments: EnvArguments = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only read the logs, and report.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing file.")] = False,
    as_json: AsJson = False,
) -> None:
    """Fit a model to logged steps, and report its quality on held-out episodes."""
    kind = kind or ("dvae" if cost is None and miss_rate is None else "learned_linear")
    if kind not in _KINDS:
        raise typer.BadParameter(f"unknown kind {kind!r}; {suggest(kind, _KINDS)}")
    if kind == "dvae" and (cost is not None or miss_rate is not None):
        raise typer.BadParameter("a dvae takes no --cost or --miss-rate; its shield's config does")
    if kind != "dvae" and cost is None:
        raise typer.BadParameter("learned_linear needs --cost module:attribute")
    if kind != "dvae" and settings:
        raise typer.BadParameter("--set is for --kind dvae")
    logs = [log.expanduser() for log in logs]
    target = None if dry_run else _writable(out, logs, force)
    function = None if cost is None else import_callable(cost, Path.cwd())
    table: dict[str, Any] = {
        "observation": _names(observation),
        "action": _names(action),
        "next_observation": _names(next_observation),
        "episode": episode,
        "time": None if time is None else _names(time),
        "reward": reward,
        "terminated": terminated,
        "truncated": truncated,
        "decimal": decimal,
        "thousands": thousands,
        "encoding": encoding,
        "states": dict(map(_states, states or [])),
        "sentinels": None if sentinels is None else list(map(_number, _names(sentinels))),
        "time_format": time_format,
        "timezone": timezone,
        "step_seconds": step_seconds,
        "jitter": jitter,
        "resample": resample,
        "max_gap": max_gap,
        "max_left_out": max_left_out,
    }
    spaces = {}
    if env_id is not None:
        with closing(make_env(env_id, env_arguments)) as env:
            spaces = {"observation_space": env.observation_space, "action_space": env.action_space}

    log = Transitions.concatenate(_read(path, table, spaces) for path in logs)
    if table["time"] and "step_seconds" not in log.names:
        print(
            f"shieldkit: warning: {time!r} holds numbers with no unit, such as a spreadsheet's "
            "serial dates, so the length of a step is not known; give --step-seconds",
            file=sys.stderr,
        )
    if not as_json:
        _print_log(log)
    result: dict[str, Any] = {}
    if target is not None:
        if kind == "dvae":
            model = _fit_dvae(log, keywords(settings, "--set"), seed, device)
        else:
            model = _fit_learned_linear(log, function, miss_rate, seed, device)
        model.save(target)
        result = {"file": str(target), "kind": kind, **model.report.as_dict()}
        if not as_json:
            print(f"\n{model.report}")
    if as_json:
        left_out = [entry._asdict() for entry in log.left_out]
        read = {"steps": len(log), "episodes": log.episode_count, **log.names, "left_out": left_out}
        print_json({**result, "log": read})


def _writable(out: Path | None, logs: list[Path], force: bool) -> Path:
    if out is None:
        raise typer.BadParameter("name the model's file with --out, or give --dry-run")
    out = out.expanduser()
    if out.exists() and any(log.exists() and out.samefile(log) for log in logs):
        raise typer.BadParameter(f"{out} is one of the logs; choose another name for the model")
    if out.exists() and not force:
        raise typer.BadParameter(f"{out} exists; choose another name, or give --force")
    return out


def _names(text: str | None) -> list[str]:
    """Split at commas. A name that holds one is written in double quotes."""
    cells = next(csv.reader([(text or "").replace("\n", " ")], skipinitialspace=True), [])
    return [name.strip() for name in cells if name.strip()]


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a number") from None


def _states(text: str) -> tuple[str, Any]:
    column, _, listed = text.partition("=")
    if not (words := _names(listed)):
        raise typer.BadParameter(f"--states must be like mode=OFF,HEAT,COOL; received {text!r}")
    if not all(":" in word for word in words):
        return column.strip(), words
    pairs = (word.rpartition(":") for word in words)
    return column.strip(), {word: _number(value) for word, _, value in pairs}


def _read(path: Path, table: dict[str, Any], spaces: dict[str, Any]) -> Transitions:
    named, suffix = table["observation"] and table["action"], path.suffix.lower()
    if suffix in (".npz", *HDF5) or not (named or suffix in _TABLES):
        return Transitions.load(path, **spaces)
    if not named:
        raise typer.BadParameter(f"name the columns of {path} with --observation and --action")
    return Transitions.from_table(path, **table, **spaces)


def _print_log(log: Transitions) -> None:
    plural = "s" * (log.episode_count != 1)
    rows = [("read", f"{len(log):,} steps in {log.episode_count:,} episode{plural}")]
    if "step_seconds" in log.names:
        rows.append(("step", f"{log.names['step_seconds']:g} s"))
    for key, space in (("observation", log.observation_space), ("action", log.action_space)):
        if labels := labels_of(space, log.names.get(f"{key}_names"), key):
            rows.append((key, ", ".join(label.title for label in labels)))
    print_table([*rows, *(("left out", entry) for entry in log.left_out)])
