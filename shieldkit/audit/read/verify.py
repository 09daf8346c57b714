"""Checking that a log is as it was written."""

from __future__ import annotations

import os
from collections.abc import Iterable

from shieldkit.audit.chain import Head, read_key
from shieldkit.audit.read.log import Log, Progress
from shieldkit.audit.read.sources import Source
from shieldkit.audit.read.verification import Verification
from shieldkit.errors import InvalidInput
from shieldkit.spaces.numbers import show


def verify(
    log: Source,
    *,
    key_file: str | os.PathLike[str] | None = None,
    key_env: str | None = None,
    expect: str | Iterable[str] = (),
    partial: bool = False,
    run: str | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Follow each run's hash chain, and name the records that are not as they were written.

    Args:
        log: Files, folders or gzip files.
        key_file: The file that holds the key. Each record must then be signed with it. If some runs
            had another key or none, check one `run` at a time.
        key_env: The environment variable that holds the key, in place of `key_file`.
        expect: Heads that were kept elsewhere, from `Shield.audit_head` or `Verification.heads`.
            The log must hold those very records, and so all before them in their runs.
        partial: The oldest files were put away on purpose, so a run's beginning may be missing.
            A removal at that point is then not found.
        run: Only this run: the start of its id, or `"last"`.
        progress: Called now and then with the fraction that has been read.
    """
    if not isinstance(expect, Iterable):
        raise InvalidInput(f"expect must be a head or a list of heads; received {show(expect)}")
    heads = [Head.parse(text) for text in ([expect] if isinstance(expect, str) else expect)]
    return Log(log, run, progress).verified(read_key(key_file, key_env), heads, partial)
