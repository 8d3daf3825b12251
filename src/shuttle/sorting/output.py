"""Where a sort's output goes, and writing it from this process."""

import secrets
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import BinaryIO

from shuttle import storage
from shuttle.errors import StoreError, UsageError
from shuttle.storage import Buffer, Location
from shuttle.storage.store import as_bytes


@dataclass(frozen=True)
class Output:
    """A file to replace, or a stream to write to: a pipe, a device or (`None`) standard output."""

    location: Location | None
    is_stream: bool
    replaces_input: bool = False

    @classmethod
    def at(cls, location: Location | None) -> "Output":
        """The output at `location`, once it is known to be writable."""
        if location is None and not hasattr(sys.stdout, "buffer"):
            raise UsageError("standard output cannot take bytes here; name an output file")
        if location is None or storage.is_stream(location):
            return cls(location, True)
        storage.check_writable(location)
        return cls(location, False)

    def __str__(self) -> str:
        return "standard output" if self.location is None else str(self.location)

    def write(self, buffers: Iterable[Buffer]) -> None:
        if self.location is not None and not self.is_stream:
            token = secrets.token_hex(8)
            staged = storage.stage(self.location, token, 1, None)
            try:
                staged.publish([staged.write_part(0, token, buffers)], self.replaces_input)
            finally:
                staged.abort()
            return
        try:
            if self.location is None:
                sys.stdout.flush()
                _pour(buffers, sys.stdout.buffer)
            else:
                with open(self.location.path, "wb") as stream:
                    _pour(buffers, stream)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise StoreError(f"cannot write {self}: {error.strerror}") from None


def _pour(buffers: Iterable[Buffer], stream: BinaryIO) -> None:
    for buffer in buffers:
        view = as_bytes(buffer)
        while view:
            view = view[stream.write(view) :]  # with `python -u`, a write may be short
    stream.flush()
