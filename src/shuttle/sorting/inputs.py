"""The inputs of a sort, each as a file that can be read anywhere and more than once."""

import os
import shutil
import stat
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, BinaryIO

from shuttle import storage
from shuttle.errors import InputError, StoreError
from shuttle.settings.shuffle import ShuffleSettings
from shuttle.shuffle.store import temporary_folder
from shuttle.sizes import MIB
from shuttle.storage import Location, Source

STANDARD_STREAM = "-"


@dataclass(frozen=True)
class Input:
    """A file's records, which begin at `start`. `name` is for messages."""

    name: str
    source: Source
    start: int = 0

    @property
    def size(self) -> int:
        return self.source.size - self.start

    def line_at(self, offset: int, ending: bytes) -> int:
        """The number of the line that holds a byte. It reads all before it, so is for errors."""
        steps = range(0, offset, 16 * MIB)
        return 1 + sum(
            self.source.read(at, min(steps.step, offset - at)).count(ending) for at in steps
        )


class RecordError(InputError):
    """What is wrong at `offset` in the input `name`. The client then works out the line."""

    def __init__(self, name: str, offset: int, problem: str) -> None:
        super().__init__(name, offset, problem)
        self.name, self.offset, self.problem = name, offset, problem

    def __str__(self) -> str:
        return f"{self.name}, offset {self.offset}: {self.problem}"


def open_inputs(
    names: Sequence[str], options: Mapping[str, Any] | None, store: str | None, stack: ExitStack
) -> list[Input]:
    """Find each name's files. Streams are copied to scratch files that last as `stack` does."""
    # Every name is looked up before any stream is read, so that a typo costs no piped data.
    found = [(name, _files(name, options)) for name in names]
    inputs = []
    for name, sources in found:
        if sources is None:
            inputs.append(Input(name, _spool(name, store, stack)))
        else:
            inputs += [
                Input(str(each.location) if each.relative else name, each) for each in sources
            ]
    return inputs


def _files(name: str, options: Mapping[str, Any] | None) -> list[Source] | None:
    if name == STANDARD_STREAM or storage.is_stream(Location.parse(name, options)):
        return None
    return storage.find_sources(name, options)


def _spool(name: str, store: str | None, stack: ExitStack) -> Source:
    try:
        stream = stack.enter_context(
            open(0, "rb", closefd=False) if name == STANDARD_STREAM else open(name, "rb")  # noqa: SIM115
        )
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None
    found = os.fstat(stream.fileno())
    if stat.S_ISDIR(found.st_mode):
        raise InputError(f"cannot read {name}: it is a folder")
    if stat.S_ISREG(found.st_mode) and found.st_blocks and stream.tell() == 0:
        stream.seek(0, os.SEEK_END)
        return _as_source(stream)
    folder = _scratch_folder(store)
    try:
        # It has no name, so it is private, and gone even after kill -9.
        copy = stack.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        shutil.copyfileobj(stream, copy, MIB)
        copy.flush()
    except OSError as error:
        raise StoreError(
            f"cannot copy {name} to {folder}: {error.strerror}; -T names another folder"
        ) from None
    return _as_source(copy)


def _scratch_folder(store: str | None) -> str:
    named = ShuffleSettings.load().override(store=store).store
    location = None if named is None else Location.parse(named)
    return (location if location and location.is_local else temporary_folder()).path


def _as_source(file: BinaryIO) -> Source:
    descriptors = f"/proc/{os.getpid()}/fd" if os.path.isdir("/proc/self/fd") else "/dev/fd"
    location = Location.parse(f"{descriptors}/{file.fileno()}")
    found = storage.file_info(location)
    assert found is not None
    return Source(location, found.size, found.version)
