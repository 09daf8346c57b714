"""Keeps passwords and tokens out of what the log copies from configs, metadata and errors."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

LEFT_OUT = "<left out>"

_WORD_BREAK = re.compile(r"[^A-Za-z0-9]+|(?<=[a-z0-9])(?=[A-Z])")
_SECRET_NAME = re.compile(
    r"(^|_)(pwd|(?<!low_)(?<!high_)(?<!band_)pass)$"
    r"|secret(?!ion|ar)|passw(or)?d|passphrase|token$|connection_?string"
    r"|(api|access|account|app|auth|client|encryption|licen[cs]e|master|private|shared|signing|ssh"
    r"|subscription)_?keys?(_|$)"
)
# No number is a secret under one of these.
_SECRET_TEXT_NAME = re.compile(
    r"(^|_)(auth|authorization|bearer|cookies?|credentials?|dsn|jwt|webhook(_url)?)$"
)
# A `key` is as often the name of an observation's part, so there the value has to look random.
_KEY_NAME = re.compile(r"(^|_)(key|sig|signature)$")
_RANDOM = re.compile(r"(?=\D*+\d)[\w+/=.-]{16,}")
# Words with a short number at the end, as in `robot0_gripper_qpos` or `PLC1/lidar2d`.
_WORD = r"(?>[A-Z]?[a-z]{1,19}(?:[A-Z][a-z]{2,19})*|[A-Z]{1,12})?+(?>\d{1,3}[a-zD]?)?+"
_WORDS = re.compile(rf"{_WORD}(?:[_/.-]{_WORD})*+")
_URL_USER = re.compile(r"(?<=://)[^/\s]+(?=@)")
# A name in text, as in `password=x`, `"token": "x"`, `Cookie: x` or `--api-key x`. A comparison is
# none, and neither is `module:attribute`.
_NAMED = re.compile(
    r"""(?<![\w.-])(?:([\w.-]++)["']?[ \t]*+(?:=(?!=)|(:)(?=[ \t"']))"""
    r"|--([\w-]++)(?=[ \t]))[ \t]*+"
)
_QUOTED = r""""(?:[^"\\]|\\.)*+"?|'[^']*+'?|\{[^}]*+\}?"""
# A value ends with its quotes, at the `;` of a connection string, or else with its word or line.
_VALUE = re.compile(rf"{_QUOTED}|[^;=\n&]{{1,200}}+(?=;)|(?:(?:Bearer|Basic) )?[^\s&;]++")
_HEADER_VALUE = re.compile(rf"{_QUOTED}|[^\n]++")


def redacted(value: Any, secrets: Collection[str] = (), name: str = "") -> Any:
    """Return a copy without `secrets`, values with a secret's name, and credentials in text."""
    if _is_secret(name, value):
        return LEFT_OUT
    if isinstance(value, Mapping):
        # A header may be a table, as in {"name": "Authorization", "value": "..."}.
        lowered = {str(key).lower(): item for key, item in value.items()}
        label = lowered.get("name", lowered.get("key"))
        names = {key: label if str(key).lower() == "value" and label else key for key in value}
        return {key: redacted(item, secrets, str(names[key])) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redacted(item, secrets, _name_at(value, at, name)) for at, item in enumerate(value)]
    if isinstance(value, str | int) and secrets and str(value).strip() in secrets:
        return LEFT_OUT
    return redacted_text(value) if isinstance(value, str) else value


def redacted_text(text: str) -> str:
    """Return text without the credentials of URLs, or the values that follow a secret's name."""
    text, kept, done = _URL_USER.sub(LEFT_OUT, text), [], 0
    for named in _NAMED.finditer(text):
        name, start = named[1] or named[3], named.end()
        if named.start() < done or text.startswith(LEFT_OUT, start) or not _may_be_secret(name):
            continue
        found = (_HEADER_VALUE if named[2] else _VALUE).match(text, start)
        if found and _is_secret(name, found[0].strip("\"'")):
            kept += [text[done:start], LEFT_OUT]
            done = found.end()
    return "".join(kept) + text[done:]


def _name_at(items: Sequence[Any], at: int, name: str) -> str:
    """Return what names an item: the first of a pair, the option before it, or the list's name."""
    before = items[at - 1] if at else None
    if not isinstance(before, str) or not (len(items) == 2 or before.startswith("--")):
        return name
    # Bytes have been spelt as text by now.
    is_name = len(before) <= 100 and not set(before) & set("= ")
    return before.removeprefix("b'").rstrip("':") if is_name and not _may_be_secret(name) else name


def _may_be_secret(name: str) -> bool:
    return _is_secret(name, "0a1B2c3D4e5F6g7H8i9J")


def _is_secret(name: str, value: Any) -> bool:
    # A switch, a limit or a small count is a setting, whatever it is called. A list goes by item.
    if not isinstance(value, str | Mapping) and not (isinstance(value, int) and value >= 1000):
        return False
    words = _WORD_BREAK.sub("_", name).lower()
    if _SECRET_NAME.search(words):
        return True
    if _SECRET_TEXT_NAME.search(words):
        return not isinstance(value, int)
    if not (isinstance(value, str) and _KEY_NAME.search(words)):
        return False
    return bool(_RANDOM.fullmatch(value)) and not _WORDS.fullmatch(value)
