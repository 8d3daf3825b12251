"""The options of one sort."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shuttle.errors import UsageError
from shuttle.settings.sort import SortSettings
from shuttle.sizes import KIB, parse_size
from shuttle.sorting.keys.spec import LineKey, Modifiers, line_keys


@dataclass(frozen=True, kw_only=True)
class OrderOptions(Modifiers):
    """The options that decide what the output holds."""

    key: str | Sequence[str] = ()
    field_separator: str | bytes | None = None
    unique: bool = False
    stable: bool = False
    zero_terminated: bool = False
    header: int = 0
    header_prefix: str | bytes | None = None
    format: str | None = None
    record_size: int | str | None = None
    key_size: int | str | None = None

    def __post_init__(self) -> None:
        self.line_keys()
        if not isinstance(self.header, int) or self.header < 0:
            raise UsageError(f"--header takes a number of lines, not {self.header!r}")

    def line_keys(self) -> tuple[LineKey, ...]:
        specs = [self.key] if isinstance(self.key, str | int) else self.key
        return line_keys([str(spec) for spec in specs], self.field_separator, self)

    def given(self) -> dict[str, object]:
        """The options that were set, by name."""
        values = ((each, getattr(self, each.name)) for each in dataclasses.fields(OrderOptions))
        return {each.name: value for each, value in values if value not in (each.default, [])}


@dataclass(frozen=True, kw_only=True)
class SortOptions(OrderOptions):
    """All options of `shuttle.sort`, but for those that every job takes."""

    merge: bool = False
    check: bool = False
    chunk_size: int | str | None = None
    batch_size: int | None = None
    buffer_size: int | str | None = None
    temporary_directory: str | os.PathLike[str] | None = None
    parallel: int | None = None
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settings(SortSettings())
        if self.parallel is not None and self.parallel < 1:
            raise UsageError(f"--parallel must be at least 1, not {self.parallel}")

    def settings(self, defaults: SortSettings) -> SortSettings:
        return defaults.override(chunk_size=self.chunk_size, batch_size=self.batch_size)

    @property
    def store(self) -> str | None:
        return None if self.temporary_directory is None else os.fsdecode(self.temporary_directory)

    @property
    def memory(self) -> int | None:
        """`buffer_size` in bytes. As for GNU sort, it may be a share, and a bare number is KiB."""
        if self.buffer_size is None:
            return None
        if not str(self.buffer_size).endswith("%"):
            return parse_size(self.buffer_size, bare=KIB)
        if not (share := str(self.buffer_size)[:-1]).isdecimal():
            raise UsageError(f"-S: {self.buffer_size!r} is not a share; write it like 50%")
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") * int(share) // 100


def flag(name: str) -> str:
    """An option's name on the command line."""
    return "--" + name.replace("_", "-")
