"""What writers and readers of a hash chain agree on: the hash, the signature, heads and keys.

A record's *text* is its JSON object without the closing brace. Its hash is the SHA-256 of the
hash before it, in hexadecimal, followed by its text up to the `hash` key. Its signature is the
HMAC-SHA-256 of the same, up to the `signature` key. A start record names the hash before it in its
own text, so nothing is put in front of that, and each file can be checked alone.
"""

from __future__ import annotations

import hmac
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import orjson

from shieldkit.audit.encoding import Record
from shieldkit.errors import ConfigError, InvalidInput
from shieldkit.spaces.numbers import show

#: The keys that the chain adds to records.
KEYS = frozenset({"seq", "repeats", "signature", "hash"})
#: The bytes that `,"hash":"..."}` takes at the end of a line, and `,"signature":"..."` before it.
HASH_BYTES, SIGNATURE_BYTES = 75, 79
MIN_KEY, MAX_KEY = 16, 4096  # bytes
HEAD = re.compile(r"([0-9a-f]{12}):([0-9]{1,18}):([0-9a-f]{64})")


class Head(NamedTuple):
    """A record's run, number and hash, which vouch for it and for all before it in that run."""

    run: str
    seq: int
    hash: str

    @classmethod
    def parse(cls, text: object) -> Head:
        match = HEAD.fullmatch(text.strip()) if isinstance(text, str) else None
        if match is None:
            raise InvalidInput(
                f"a head is RUN:NUMBER:HASH, as shield.audit_head gives it; received {show(text)}"
            )
        return cls(match[1], int(match[2]), match[3])

    def __str__(self) -> str:
        return f"{self.run}:{self.seq}:{self.hash}"


@dataclass(frozen=True)
class Key:
    """A signing key. It prints and pickles as the place where it is kept, and a copy reads that."""

    file: Path | None
    variable: str | None
    _secret: bytes = field(repr=False)

    def sign(self, text: bytes) -> bytes:
        return hmac.digest(self._secret, text, "sha256").hex().encode()

    def __reduce__(self) -> tuple[object, ...]:
        return read_key, (self.file, self.variable)


def read_key(file: str | os.PathLike[str] | None, variable: str | None) -> Key | None:
    """Return the key in this file or environment variable, or None if neither is given.

    No error repeats what was given, since the likeliest slip is to give the key itself.
    """
    if file is None and variable is None:
        return None
    if file is not None and variable is not None:
        raise ConfigError("audit: give key_file or key_env, not both")
    path = None
    if file is not None:
        if not isinstance(file, str | os.PathLike):
            raise ConfigError("audit: key_file must be the path of a file that holds the key")
        try:
            path = Path(file).expanduser().absolute()
            with path.open("rb") as stream:
                secret = stream.read(MAX_KEY + 1)
        except (OSError, ValueError) as error:
            why = getattr(error, "strerror", None) or "it is no path"
            raise ConfigError(f"audit: cannot read key_file: {why}") from None
    elif isinstance(variable, str) and variable in os.environ:
        secret = os.fsencode(os.environ[variable])
    else:
        raise ConfigError("audit: key_env must be the name of an environment variable that is set")
    if len(secret) > MAX_KEY or len(secret.strip()) < MIN_KEY:
        raise ConfigError(
            f"audit: the key must have {MIN_KEY} to {MAX_KEY:,} bytes; make one with "
            "`openssl rand -hex 32`"
        )
    return Key(path, variable, secret.strip())


def canonical_text(record: Record, *without: str) -> bytes:
    """Return the text that is hashed where a structlog renderer, and not we, spells the line."""
    kept = {key: value for key, value in record.items() if key not in without}
    return orjson.dumps(kept, option=orjson.OPT_SORT_KEYS)[:-1]
