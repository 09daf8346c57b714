"""Gathers the commands from the plugins, and ends a user's mistake with one line."""

from __future__ import annotations

import inspect
import io
import re
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated, Any

import typer

from shieldkit.cli.output import printable
from shieldkit.config import registry
from shieldkit.config.hookspecs import resolved
from shieldkit.errors import ShieldError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return the exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may have letters that its encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _warn
            status = _app(arguments[0])(arguments, prog_name="shieldkit", standalone_mode=False)
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        see = f" (see {context.command_path} --help)" if context else ""
        _say("error", getattr(error, "format_message", error.__str__)() + see)
        return 2
    except BrokenPipeError:
        return 1  # the reader has gone, as with `| head`
    except (ShieldError, OSError) as error:
        _say("error", error)
        return 1
    return status if isinstance(status, int) else 0


def _app(wanted: str) -> typer.Typer:
    commands: dict[str, Any] = {}
    for plugin in registry.plugins():
        commands |= {name: c for name, c in plugin.commands.items() if name not in commands}
        if wanted in commands:  # so load no other plugin, and no other command
            commands = {wanted: commands[wanted]}
            break
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    for name, reference in commands.items():
        try:
            command = resolved(reference)
        except Exception as error:
            _say("warning", f"the command {name!r} did not load: {error}")
            continue
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, short_help=_summary(command.info.help))
        else:
            app.command(name, short_help=_summary(inspect.getdoc(command)))(command)
    return app


def _summary(text: object) -> str | None:
    """Return a help text's first line, which Typer would otherwise cut off in mid-sentence."""
    return text.partition("\n")[0] if isinstance(text, str) else None


def _show_version(asked: bool) -> None:
    if asked:
        print(f"shieldkit {version('shieldkit')}")
        raise typer.Exit


def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """A runtime safety shield between any policy and any Gymnasium environment."""


def _warn(message: object, *_: Any, **__: Any) -> None:
    _say("warning", re.sub(r"\x1b\[\d+m(WARN: )?", "", str(message)))  # Gymnasium colours its own


def _say(kind: str, message: object) -> None:
    print(f"shieldkit: {kind}: {printable(' '.join(str(message).split()))}", file=sys.stderr)
