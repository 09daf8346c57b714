"""Keeps passwords and tokens out of what a start record copies from a config or from metadata."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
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
_URL_OPTION = re.compile(r"(?<=[?&;])([\w.-]++)=([^&;\s]++)")


def redacted(value: Any, secrets: Collection[str] = (), name: str = "") -> Any:
    """Return a copy without `secrets`, values with a secret's name, and credentials in URLs."""
    if _is_secret(name, value):
        return LEFT_OUT
    if isinstance(value, Mapping):
        return {key: redacted(item, secrets, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redacted(item, secrets, name) for item in value]
    if isinstance(value, str | int) and secrets and str(value).strip() in secrets:
        return LEFT_OUT
    if not isinstance(value, str):
        return value
    return _URL_OPTION.sub(_option, _URL_USER.sub(LEFT_OUT, value)) if "://" in value else value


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


def _option(match: re.Match[str]) -> str:
    return f"{match[1]}={LEFT_OUT}" if _is_secret(match[1], match[2]) else match[0]
