"""Keeps a wake from reading the entries that lie before its checkpoint.

Such an entry still answers a call of its name, but few are ever called again. So a checkpoint
*archives* those that are needed for nothing else: it writes a short hash of their names into an
index, which has 4 bytes for each position. An attempt reads them only when it meets such a name.

The entries stay where they are. So if the index is lost, damaged or out of date, all are read.
"""

import hashlib
from collections.abc import Iterator, Mapping

from handoff_mq.payloads.payloads import Payloads
from handoff_mq.payloads.pools import Load
from handoff_mq.records import stored
from handoff_mq.records.execution import Execution
from handoff_mq.records.rows import PartKey, Parts
from handoff_mq.records.status import Refused

_WIDTH = 4
_PAGE_BYTES = 256 * _WIDTH
_KEPT, _NO_ENTRY = b"\0" * _WIDTH, b"\xff" * _WIDTH
"""In place of a hash: every attempt reads this position, or none need do so."""


def _hash(name: str) -> bytes:
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).digest()
    return b"%c%b" % (1 + digest[0] % 254, digest[1:_WIDTH])


def page_keys(execution: Execution, position: int) -> list[PartKey]:
    """Names the parts of an index that goes up to this position."""
    pages = range(-(-position * _WIDTH // _PAGE_BYTES))
    return [(execution.envelope.id, f"{execution.kind}{stored.ARCHIVE_PART}{n}") for n in pages]


class Archive:
    """One version of the index. It does not change."""

    def __init__(self, hashes: bytes = b"") -> None:
        self._hashes = hashes
        self.end = len(hashes) // _WIDTH
        """The last position that it covers."""

    @classmethod
    async def read(cls, load: Load, execution: Execution, payloads: Payloads) -> "Archive":
        """Reads the index as far as the latest checkpoint."""
        end = execution.checkpoints[-1].position if execution.checkpoints else 0
        if not (keys := page_keys(execution, end)):
            return cls()
        try:
            pages = [
                payloads.unseal(key, page, is_encrypted=execution.envelope.key_id) if page else b""
                for key, page in zip(keys, await load(keys, end * _WIDTH), strict=True)
            ]
        except Refused:
            return cls()
        return cls(b"".join(page.ljust(_PAGE_BYTES, b"\0") for page in pages)[: end * _WIDTH])

    def __len__(self) -> int:
        """Counts the archived entries."""
        return self.end - sum(1 for mark in (_KEPT, _NO_ENTRY) for _ in self._positions(mark))

    def kept(self, last: int) -> list[int]:
        """Returns the positions up to `last` that every attempt reads."""
        return [*self._positions(_KEPT), *range(self.end + 1, last + 1)]

    def named(self, name: str) -> list[int]:
        """Returns where this name has archived entries. Now and then another name has them."""
        return list(self._positions(_hash(name))) if self.end else []

    def starting_at(self, first: int) -> Iterator[int]:
        """Yields the positions of the archived entries from this one on."""
        for position in range(first, self.end + 1):
            if self._hashes[_place(position)] not in (_KEPT, _NO_ENTRY):
                yield position

    def plus(self, names: Mapping[int, str | None], end: int) -> "Archive":
        """Returns the index with these positions added. None says that one has no entry."""
        hashes = bytearray(self._hashes.ljust(end * _WIDTH, b"\0"))
        for position, name in names.items():
            hashes[_place(position)] = _NO_ENTRY if name is None else _hash(name)
        return Archive(bytes(hashes))

    def parts(self, old: "Archive", execution: Execution, payloads: Payloads) -> Parts:
        """Returns the pages that differ from those of `old`."""
        parts = {}
        for number, key in enumerate(page_keys(execution, self.end)):
            page = slice(number * _PAGE_BYTES, (number + 1) * _PAGE_BYTES)
            if self._hashes[page] != old._hashes[page]:
                parts[key] = payloads.seal(key, self._hashes[page])
        return parts

    def _positions(self, mark: bytes) -> Iterator[int]:
        at = 0
        while (at := self._hashes.find(mark, at)) >= 0:
            if at % _WIDTH == 0:
                yield at // _WIDTH + 1
            at += _WIDTH - at % _WIDTH


def _place(position: int) -> slice:
    return slice((position - 1) * _WIDTH, position * _WIDTH)
