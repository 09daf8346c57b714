"""Adds each command's own help to the page that lists the commands, as MkDocs builds the site."""

import io
import re
from contextlib import redirect_stdout

from shieldkit.cli.main import main


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri != "reference/commands.md":
        return markdown
    commands = re.findall(r"(?m)^\| `shieldkit ([a-z]+(?: [a-z]+)?)", markdown)
    return "\n\n".join([markdown, *map(_section, commands)])


def _section(command):
    with redirect_stdout(io.StringIO()) as printed:
        if main([*command.split(), "--help"]):
            raise RuntimeError(f"there is no command 'shieldkit {command}'")
    return f"## shieldkit {command}\n\n```text\n{printed.getvalue()}```"
