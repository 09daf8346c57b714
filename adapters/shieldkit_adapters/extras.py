"""The message for a framework that is not installed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from shieldkit import ShieldError


class MissingExtra(ShieldError, ModuleNotFoundError):
    """An adapter or an example needs a package that one of shieldkit's extras brings."""


@contextmanager
def needs(extra: str, *packages: str) -> Iterator[None]:
    """Turn a failed import of one of these packages into one line with the install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in packages:
            raise
        message = f"{package} is not installed; run: pip install 'shieldkit[{extra}]'"
        raise MissingExtra(message, name=package) from None
