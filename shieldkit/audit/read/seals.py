"""Checks one record's hash and signature: by its bytes, or by its values if structlog wrote it."""

from __future__ import annotations

import hmac
from hashlib import sha256

from shieldkit.audit.chain import HASH_BYTES, SIGNATURE_BYTES, Key, canonical_text
from shieldkit.audit.encoding import Record


def digest_of(text: bytes, before: str) -> str:
    return sha256(before.encode() + text).hexdigest()


def _canonical(record: Record, *without: str) -> bytes:
    try:
        return canonical_text(record, *without)
    except TypeError:  # it nests more deeply than any writer could have made it
        return b""


def fits(line: bytes, record: Record, before: str) -> bool:
    """Return whether a record's hash is right, if `before` is the one before it."""
    stated: str = record["hash"]
    return digest_of(line[:-HASH_BYTES], before) == stated or (
        digest_of(_canonical(record, "hash"), before) == stated
    )


def is_signed(line: bytes, record: Record, before: str, key: Key) -> bool:
    """Return whether a record's signature was made with this key."""
    stated = str(record.get("signature")).encode()

    def signs(text: bytes) -> bool:
        return hmac.compare_digest(key.sign(before.encode() + text), stated)

    # What stands between the signed text and the hash must be the signature, and nothing else.
    text = line[: -HASH_BYTES - SIGNATURE_BYTES]
    seal = b',"signature":"%b","hash":"%b"}' % (stated, record["hash"].encode())
    return (line.endswith(seal) and signs(text)) or signs(_canonical(record, "signature", "hash"))
