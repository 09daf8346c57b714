"""`shieldkit audit`."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shieldkit import audit as tools
from shieldkit.audit.chain import HEAD
from shieldkit.audit.read.naming import Naming
from shieldkit.audit.read.phrases import moment, percent, place
from shieldkit.cli.arguments import AsJson, EnvArguments, make_env
from shieldkit.cli.output import print_json, print_table, printable, progress
from shieldkit.errors import InvalidInput
from shieldkit.files import atomic_write, read_text, reading

if TYPE_CHECKING:
    from shieldkit.audit import Change, Replay, Summary, Verification

audit = typer.Typer(
    help="Read audit logs: what was blocked, why, and what a changed rule would have done.",
    rich_markup_mode=None,
)

Logs = Annotated[list[Path], typer.Argument(metavar="LOG...", help="Files, folders or .gz files.")]
Run = Annotated[str | None, typer.Option(help="Only this run: the start of its id, or 'last'.")]
Top = Annotated[int, typer.Option(min=0, help="How many rows to list in each long table.")]
_MAX_HEADS = 2**26  # bytes
_FILTERS = {
    "constraint": Annotated[str | None, typer.Option(help="Only what this constraint blocked.")],
    "status": Annotated[
        str | None, typer.Option(help="Only corrected, relaxed, fallback or refused.")
    ],
    "env": Annotated[int | None, typer.Option(min=0, help="Only the environment of this number.")],
    "episode": Annotated[int | None, typer.Option(min=0, help="Only the episodes of this number.")],
    "run": Run,
    "since": Annotated[str | None, typer.Option(help="From this UTC time, as 2026-03-01T14:30.")],
    "until": Annotated[str | None, typer.Option(help="Before this UTC time.")],
}


def _filtered(command: Any) -> Any:
    """Have Typer see an option for each filter in place of a command's `**filters`."""
    *own, rest = inspect.signature(command, eval_str=True).parameters.values()
    shared = [
        inspect.Parameter(name, rest.KEYWORD_ONLY, default=None, annotation=option)
        for name, option in _FILTERS.items()
    ]
    command.__signature__ = inspect.Signature([*own, *shared])
    return command


@audit.command()
@_filtered
def summary(
    logs: Logs,
    top: Top = 10,
    as_json: AsJson = False,
    **filters: Any,
) -> None:
    """Counts and rates by constraint, run and episode."""
    with progress("Reading") as advance:
        result = tools.summary(logs, top=top, progress=advance, **filters)
    _show(result, as_json, partial(_print_summary, top=top))


@audit.command()
@_filtered
def explain(
    logs: Logs,
    line: Annotated[int | None, typer.Option(min=1, help="The record on this line.")] = None,
    step: Annotated[int | None, typer.Option(min=0, help="This step of an episode.")] = None,
    as_json: AsJson = False,
    **filters: Any,
) -> None:
    """One decision in plain words: the first that the options select."""
    with progress("Reading") as advance:
        result = tools.explain(logs, line=line, step=step, progress=advance, **filters)
    _show(result, as_json, print)


@audit.command()
def config(logs: Logs, run: Run = "last") -> None:
    """Print a run's config as TOML, to change and replay."""
    with progress("Reading") as advance:
        text = tools.logged_config(logs, run=run or "last", progress=advance)
    typer.echo(text.encode(), nl=False)  # TOML is UTF-8, whatever the locale


@audit.command()
def replay(
    logs: Logs,
    config: Annotated[Path, typer.Option(help="The new shield's TOML file.")],
    env_id: Annotated[
        str | None, typer.Option("--env", help="A Gymnasium id, for constraints that read from it.")
    ] = None,
    env_arguments: EnvArguments = None,
    run: Run = None,
    top: Top = 10,
    check: Annotated[
        bool,
        typer.Option("--check", help="Exit with 1 on any change, or an incomplete or broken log."),
    ] = False,
    updates: Annotated[
        bool, typer.Option(help="Make the logged updates to the config's shield too.")
    ] = True,
    as_json: AsJson = False,
) -> None:
    """Show what another config would newly block or allow."""
    if env_arguments and env_id is None:
        raise typer.BadParameter("--env-arg needs --env")
    with ExitStack() as stack, progress("Reading") as advance:
        env = None if env_id is None else stack.enter_context(make_env(env_id, env_arguments))
        result = tools.replay(
            logs, config, env, run=run, top=top, updates=updates, progress=advance
        )
    _show(result, as_json, _print_replay)
    if check and (result.changed or not result.complete):
        raise typer.Exit(1)


@audit.command()
@_filtered
def report(
    logs: Logs,
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("report.html"),
    x: Annotated[str | None, typer.Option(help="The heat map's x, as soc, 2 or pos.0.")] = None,
    y: Annotated[str | None, typer.Option(help="The heat map's y.")] = None,
    **filters: Any,
) -> None:
    """Write one self-contained HTML page."""
    with progress("Reading") as advance:
        page = tools.report(logs, out, x=x, y=y, progress=advance, **filters)
    print(f"Wrote {printable(page)}")


@audit.command()
def verify(
    logs: Logs,
    key_file: Annotated[Path | None, typer.Option(help="The file with the signing key.")] = None,
    key_env: Annotated[str | None, typer.Option(help="The variable with the signing key.")] = None,
    expect: Annotated[
        list[str] | None, typer.Option(help="A head that the log must hold, or a file of them.")
    ] = None,
    save_heads: Annotated[
        Path | None, typer.Option(help="Write each run's head here, unless the log is broken.")
    ] = None,
    is_partial: Annotated[
        bool, typer.Option("--partial", help="The oldest files were put away on purpose.")
    ] = False,
    run: Run = None,
    as_json: AsJson = False,
) -> None:
    """Check for tampering. Exits with 0 if intact, 1 if broken, 2 if unfinished or unchained."""
    heads = [head for given in expect or () for head in _heads(given)]
    if save_heads is not None and save_heads.is_file() and save_heads.stat().st_size:
        _heads(str(save_heads))  # so that a slip cannot replace a log or a key
    with progress("Reading") as advance:
        result = tools.verify(
            logs,
            key_file=key_file,
            key_env=key_env,
            expect=heads,
            partial=is_partial,
            run=run,
            progress=advance,
        )
    if save_heads is not None and result.status != "broken":
        with atomic_write(save_heads) as file:
            file.write("".join(f"{head}\n" for head in result.heads).encode())
    if as_json:
        print_json(result.as_dict())
    else:
        _print_verification(result)
    raise typer.Exit(result.exit_code)


@audit.command()
def schema() -> None:
    """Print the JSON Schema of a log's lines."""
    print_json(tools.schema())


def _show(result: Any, as_json: bool, print_text: Callable[[Any], None]) -> None:
    """Print a tool's result, after a warning of each damaged line that it met."""
    for message in result.damage.messages():
        warnings.warn(message, stacklevel=1)  # the command line prints it on stderr
    if as_json:
        print_json(result.as_dict())
    else:
        print_text(result)


def _heads(given: str) -> list[str]:
    """Return the heads in a file, or the one that is given."""
    if given.count(":") == 2 and not Path(given).exists():
        return [given]
    with reading(given):
        lines = read_text(given, _MAX_HEADS).split()
        if not lines or not all(map(HEAD.fullmatch, lines)):  # not shown, as it may be a key
            raise InvalidInput("it is not a list of heads, as --save-heads writes them")
    return lines


def _print_verification(result: Verification) -> None:
    records = sum(run["records"] for run in result.runs)
    print(f"{result.status.capitalize()}: {records:,} records in {len(result.runs):,} run(s).")
    for found in result.breaks:
        print(printable(found))
    if more := result.break_count - len(result.breaks):
        print(f"and {more:,} more breaks")
    if going := [run for run in result.runs if not run["finished"]]:
        rows = [{"unfinished run": run["run"], "records": run["records"]} for run in going]
        _print_rows(rows[:10])
    _print_notes(result.notes)


def _print_summary(result: Summary, top: int) -> None:
    decisions = result.decisions
    rows: list[list[Any]] = [
        ["decisions", decisions, "" if result.exact or decisions is None else "or more"],
        ["interventions", result.interventions, percent(result.rate)],
    ]
    for status, count in result.by_status.items():
        if status != "passed" and (count or status != "relaxed"):
            rate = count / decisions if count is not None and decisions else None
            rows.append([f"  {status}", count, percent(rate)])
    if result.violations:
        passed = f"{result.violations_passed:,} after a proposal that passed"
        rows.append(["violations", result.violations, passed])
        rows += [[f"  {harm}", count, ""] for harm, count in [*result.by_harm.items()][:top]]
    for label in ("model errors", "late", "overrides", "updates"):
        if count := getattr(result, label.replace(" ", "_")):
            rows.append([label, count, ""])
    if result.first and result.last:
        print(printable(f"From {moment(result.first)} to {moment(result.last)}"), end="\n\n")
    print_table(rows)
    _print_rows([{"constraint": name, **row} for name, row in result.by_constraint.items()])
    _print_rows([{"broken": name, **row} for name, row in result.broken.items()])
    for table in (result.by_run, result.by_env):
        if len(table) > 1:
            worst = sorted(table, key=lambda row: (-row["violations"], -row["interventions"]))
            _print_rows(table if len(table) <= top else worst[:top], len(table) - top)
    _print_rows(result.by_episode)
    _print_notes(result.notes)


def _print_rows(rows: list[dict[str, Any]], more: int = 0) -> None:
    if rows:
        print()
        cells = [[percent(v) if key == "rate" else v for key, v in row.items()] for row in rows]
        print_table(cells, [key.replace("_", " ") for key in rows[0]])
        if more > 0:
            print(f"and {more:,} more; --top or --json lists them")


def _print_replay(result: Replay) -> None:
    def by(counts: dict[str, int]) -> str:
        return ", ".join(f"{name} {count:,}" for name, count in counts.items())

    rows: list[list[Any]] = [
        ["steps replayed", result.replayed, ""],
        ["newly blocked", result.newly_blocked, by(result.blocked_by)],
        ["newly allowed", result.newly_allowed, by(result.allowed_by)],
        ["replaced differently", result.replaced_differently, ""],
    ]
    if result.skipped:
        passing = f"{result.allowed_if_unchanged:,} of them newly allowed; see below"
        rows.append(
            ["skipped", sum(result.skipped.values()), passing * bool(result.allowed_if_unchanged)]
        )
    if result.violations:
        blocked = f"{result.violations_blocked:,} at a step where something else is now executed"
        rows.append(["real violations", result.violations, blocked])
    print_table(rows)
    for kind in ("newly_blocked", "newly_allowed", "replaced_differently"):
        if changes := [change for change in result.changes if change.kind == kind]:
            print(f"\n{kind.replace('_', ' ').capitalize()}, the first {len(changes)}:")
            header = ["line", "where", "observation", "proposed", "before", "now"]
            print_table([_change(change, result.naming) for change in changes], header)
    _print_notes(result.notes)


def _change(change: Change, naming: Naming) -> list[Any]:
    where = f"{Path(change.file).name}:{change.line}", place(vars(change))
    proposal = naming.observed(change.observation), naming.acted(change.proposed)
    return [*where, *proposal, _side(change.before, naming), _side(change.after, naming)]


def _side(side: dict[str, Any], naming: Naming) -> str:
    if side["status"] == "passed":
        return "passed"
    why = side["error"] or ", ".join(reason["constraint"] for reason in side["reasons"])
    action = "" if side["action"] is None else f" to {naming.acted(side['action'])}"
    return f"{side['status']}{action} ({why})"


def _print_notes(notes: list[str]) -> None:
    for note in notes:
        print(f"\n{printable(note)}")
