"""Where a sort's output goes, and in what form."""

import errno
import itertools
import secrets
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import BinaryIO

from shuttle import storage
from shuttle.errors import InputError, StoreError, StoreFullError, UsageError
from shuttle.sizes import GIB
from shuttle.sorting.conversion import ColumnProfile, Conversion, Path
from shuttle.sorting.encodings import Encoding
from shuttle.sorting.formats.base import Format
from shuttle.storage import Buffer, Location, Staged
from shuttle.storage.replacing import OldFiles
from shuttle.storage.store import as_bytes
from shuttle.system import widen_pipe


@dataclass(frozen=True)
class Output:
    """A file to replace, a folder of parts, or a stream: a pipe, a device or (`None`) stdout.

    `extension` is for the files of a folder, and `compression` one of the keys of `CODECS`.
    `footer` follows the last record. A folder has that many `shards`, or files of `file_size`, or
    else a file for each key range, and they replace its `old` files.
    """

    location: Location | None
    is_stream: bool = False
    is_folder: bool = False
    replaces_input: bool = False
    extension: str = ""
    compression: str = ""
    bgzf: bool = False
    encoding: Encoding | None = None
    footer: bytes = b""
    conversion: Conversion | None = None
    shards: int = 0
    file_size: int = 0
    old: OldFiles = ()
    overwrite: bool = False

    @classmethod
    def stream(cls, location: Location | None) -> "Output":
        if location is None and not hasattr(sys.stdout, "buffer"):
            raise UsageError("standard output cannot take bytes here; name an output file")
        return cls(location, is_stream=True)

    @property
    def name(self) -> str:
        """The name whose extensions tell the format and compression."""
        return str(self.location).rstrip("/") if self.location else ""

    @property
    def is_cut(self) -> bool:
        """Whether its files end at a size or count of their own, and not with the key ranges."""
        return bool(self.shards or self.file_size)

    def __str__(self) -> str:
        return "standard output" if self.location is None else str(self.location)

    @property
    def needs_order(self) -> bool:
        """Whether one process must write all of it, from the start to the end."""
        if self.location is None or self.is_stream:
            return True
        return not (self.is_folder or storage.takes_any_parts(self.location))

    def keeps_sizes(self, format: Format) -> bool:
        """Whether a part will be as large as the records that go into it."""
        changes = self.compression or self.encoding or self.conversion
        return not (format.unique or format.rewrites_records or changes)

    def with_profiles(self, profiles: Mapping[Path, ColumnProfile], records: int) -> "Output":
        """The output, once all the input has shown what its columns hold."""
        if not self.conversion:
            return self
        conversion = replace(self.conversion, profiles=profiles)
        if conversion.source == "jsonl" and not records:  # so no name can be wrong
            conversion = replace(conversion, column_types=(), partition_by=())
        elif conversion.source == "jsonl" != conversion.to and not profiles:
            raise InputError("no object in the input has a key, so its rows would have no columns")
        return replace(self, conversion=conversion)

    @property
    def enough_memory(self) -> int | None:
        """A default budget above this gains nothing: spilling costs little beside converting."""
        return GIB if self.conversion else None

    def has_trailer(self, format: Format) -> bool:
        """Whether a file of several parts ends with one more, which describes them."""
        return self.conversion.to == "parquet" if self.conversion else format.rewrites_records

    def file_names(self, count: int) -> list[str]:
        digits = max(5, len(str(count - 1)))
        return [f"part-{i:0{digits}}{self.extension}{self.compression}" for i in range(count)]

    def stage(
        self, token: str, count: int, sizes: Sequence[int] | None, names: Sequence[str] = ()
    ) -> Staged:
        """Begin `count` parts. Those of a folder are the files `names`, by default numbered."""
        assert self.location is not None
        if not self.is_folder:
            return storage.stage(self.location, token, count, sizes)
        names = names or self.file_names(count)
        return storage.stage_folder(self.location, token, names, sizes, self.old, self.overwrite)

    def write(
        self, parts: Iterable[Iterable[Buffer]], count: int, names: Sequence[str] = ()
    ) -> None:
        """Write `count` parts, one after the other, from this process."""
        if not self.is_folder:
            parts, count = [itertools.chain.from_iterable(parts)], 1
        if self.is_stream:
            self._pour(*parts)
            return
        token = secrets.token_hex(8)
        with storage.hold_lease(), ExitStack() as stack:
            staged = self.stage(token, count, None, names)
            stack.callback(staged.abort)
            receipts = [staged.write_part(i, token, part) for i, part in enumerate(parts)]
            staged.publish(receipts, self.replaces_input)

    def _pour(self, buffers: Iterable[Buffer]) -> None:
        try:
            if self.location is None:
                sys.stdout.flush()
                _write_all(buffers, sys.stdout.buffer)
            else:
                with open(self.location.path, "wb") as stream:
                    _write_all(buffers, stream)
        except BrokenPipeError:
            raise
        except OSError as error:
            kind = StoreFullError if error.errno in (errno.ENOSPC, errno.EDQUOT) else StoreError
            raise kind(f"cannot write {self}: {error.strerror}") from None


def _write_all(buffers: Iterable[Buffer], stream: BinaryIO) -> None:
    widen_pipe(stream)
    for buffer in buffers:
        view = as_bytes(buffer)
        while view:
            view = view[stream.write(view) :]  # with `python -u`, a write may be short
    stream.flush()
