"""One version of one input file."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from shuttle.sizes import MIB
from shuttle.storage.errors import NotFoundError, changed, too_short
from shuttle.storage.location import Location
from shuttle.storage.store import Buffer, as_bytes

_REQUESTS_AT_ONCE = 16


@dataclass(frozen=True)
class Source:
    """A file as it was when it was found. Reading it after any change is an `InputError`."""

    location: Location
    size: int
    version: str
    mtime: float = 0.0
    relative: str = ""  # its path below the folder or pattern that found it; "" if named itself

    def read_into(self, offset: int, buffer: Buffer) -> None:
        """Fill `buffer` with the bytes from `offset`."""
        view = as_bytes(buffer)
        if not view:
            return
        if offset + len(view) > self.size:
            raise too_short(self.location, offset + len(view))
        try:
            self.location.store.read_into(self.location, offset, view, self.version)
        except NotFoundError:
            raise changed(self.location) from None

    def read(self, offset: int = 0, length: int | None = None) -> bytearray:
        """Up to `length` bytes from `offset`; by default, all."""
        left = max(self.size - offset, 0)
        data = bytearray(left if length is None else min(length, left))
        self.read_into(offset, data)
        return data

    def read_ranges(self, ranges: Iterable[tuple[int, int]]) -> list[bytes]:
        """The bytes of each (offset, length), cut at the end of the file."""

        def read(span: tuple[int, int]) -> bytes:
            return bytes(self.read(*span))

        if self.location.is_local:
            return [read(span) for span in ranges]
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(pool.map(read, ranges))

    def stream(self, offset: int, length: int, step: int = 16 * MIB) -> Iterator[memoryview]:
        """A range, `step` bytes at a time. Each view is valid until the next is taken."""
        buffer = memoryview(bytearray(min(step, length)))
        for start in range(offset, offset + length, step):
            view = buffer[: offset + length - start]
            self.read_into(start, view)
            yield view

    def check_unchanged(self) -> None:
        found = self.location.store.info(self.location)
        if found is None or found.version != self.version:
            raise changed(self.location)
