"""Numbers a run's records, and chains each to the one before by a hash."""

from __future__ import annotations

from binascii import hexlify
from collections.abc import Iterable
from hashlib import sha256
from operator import methodcaller

from orjson import dumps

from shieldkit.audit.chain import Key, canonical_text
from shieldkit.audit.encoding import Record, plain

_listed = methodcaller("tolist")


class Chain:
    """A run's chain. Seal records, deliver them, and then call `confirm`.

    Whatever cuts that short, from a full disk to Ctrl-C, leaves the chain in doubt: any of the
    sealed records may have arrived. The run's next record then lists all their hashes.

    Attributes:
        hashes: That of the last record known to be delivered, and those sealed since. There is an
            empty one before the first record.
        next: The next record's number.
    """

    __slots__ = ("_key", "hashes", "next")

    def __init__(self, key: Key | None) -> None:
        self._key = key
        self.hashes = [b""]
        self.next = 0

    def lines(self, records: Iterable[Record]) -> bytearray:
        """Seal records, and return them as lines of strict JSON."""
        lines = bytearray()  # orjson's results have spare room, so a list of them takes far more
        hashes, key = self.hashes, self._key
        for record in records:
            record["seq"] = self.next
            try:
                text = dumps(record, _listed)[:-1]
            except TypeError:
                text = b"null"
            if text.rfind(b"null") >= 0:  # what orjson makes of NaN; `find` is slower here
                text = dumps(plain(record))[:-1]
            before = b"" if record["event"] == "start" else hashes[-1]
            if key is not None:
                text += b',"signature":"%b"' % key.sign(before + text)
            hashes.append(digest := hexlify(sha256(before + text).digest()))
            self.next += 1
            lines += b"".join((text, b',"hash":"', digest, b'"}\n'))
        return lines

    def values(self, record: Record, start: bool) -> Record:
        """Seal a record by its values, for a renderer that will spell it in its own way."""
        sealed: Record = plain(record) | {"seq": self.next}
        before = b"" if start else self.hashes[-1]
        if self._key is not None:
            text = canonical_text(sealed, "signature", "hash")
            sealed["signature"] = self._key.sign(before + text).decode()
        sealed["hash"] = sha256(before + canonical_text(sealed, "hash")).hexdigest()
        self.hashes.append(sealed["hash"].encode())
        self.next += 1
        return sealed

    def confirm(self) -> None:
        """Note that all that was sealed has been delivered."""
        del self.hashes[:-1]

    def withdraw(self) -> None:
        """Note that none of what was sealed since the last `confirm` has left the process."""
        self.next -= len(self.hashes) - 1
        del self.hashes[1:]
