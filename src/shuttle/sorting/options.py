"""The options of `sort` and its sibling commands.

An option is a field of the group that it belongs to, and a flag of the same name in `cli/sort.py`.
"""

import codecs
import dataclasses
import os
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, dataclass_transform

from shuttle.errors import UsageError
from shuttle.settings.sections import SortSettings
from shuttle.sizes import KIB, parse_size
from shuttle.sorting.conversion import parse_column_type
from shuttle.sorting.encodings import keeps_ascii
from shuttle.sorting.keys.spec import LineKey, Modifiers, line_keys

MOST_FILES = 1_000_000

_TABLES = ("csv", "tsv", "jsonl", "parquet")
_DELIMITER_NAMES = {b"comma": b",", b"semicolon": b";", b"pipe": b"|", b"tab": b"\t", b"\\t": b"\t"}
_DELIMITER_NAMES |= {b"space": b" "}
_ESCAPES = {"\\": True, "\\\\": True, "backslash": True, '"': False, "quote": False, "none": False}

T = TypeVar("T")


@dataclass_transform(kw_only_default=True, frozen_default=True)
def keyword_group(group: type[T]) -> type[T]:
    """A dataclass that only lends its fields. Making its methods would slow every start."""
    return dataclass(frozen=True, kw_only=True, init=False, eq=False, repr=False)(group)


@keyword_group
class FormatOptions:
    """How records are read. `formats/choose.py` says which format takes which."""

    format: str | None = None
    zero_terminated: bool = False
    header: int = 0
    header_prefix: str | bytes | None = None
    no_header: bool = False
    footer: int = 0
    comment_prefix: str | bytes | None = None
    record_size: int | str | None = None
    delimiter: str | bytes | None = None
    encoding: str | None = None
    quotes: bool | None = None
    escape: str | None = None
    null: str | Sequence[str] = ()


@keyword_group
class KeyOptions:
    """Which parts of a record are its keys."""

    key: str | int | Sequence[str | int] = ()
    field_separator: str | bytes | None = None
    key_size: int | str | None = None
    by: str | int | Sequence[str | int] = ()


@keyword_group
class OrderingOptions(Modifiers):
    """How keys compare, and what becomes of records that tie."""

    unique: bool = False
    stable: bool = False


@keyword_group
class OutputOptions:
    """How the output is written."""

    parts: bool = False
    to: str | None = None
    compression: str | None = None
    column_type: str | Sequence[str] = ()
    partition_by: str | int | Sequence[str | int] = ()
    shards: int | None = None
    file_size: int | str | None = None
    overwrite: bool = False


@keyword_group
class CommonOptions(OutputOptions, FormatOptions):
    """What every command that reads records takes."""

    include: str | Sequence[str] = ()
    exclude: str | Sequence[str] = ()
    files0_from: str | os.PathLike[str] | None = None
    compress_program: str | None = None
    chunk_size: int | str | None = None
    batch_size: int | None = None
    buffer_size: int | str | None = None
    temporary_directory: str | os.PathLike[str] | None = None
    parallel: int | None = None
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)


@keyword_group
class ShufKeywords(CommonOptions):
    """What `shuttle.shuf` takes. Its `seed` is among the options of a job."""

    top: int | None = None


@keyword_group
class UniqKeywords(ShufKeywords, KeyOptions):
    """What `shuttle.uniq` takes."""

    ignore_case: bool = False
    count: bool = False


@keyword_group
class SortKeywords(ShufKeywords, OrderingOptions, KeyOptions):
    """What `shuttle.sort` takes."""

    unique_by: str | int | Sequence[str | int] = ()
    random_source: str | os.PathLike[str] | None = None
    merge: bool = False
    check: bool = False


@dataclass(frozen=True, kw_only=True)
class SortOptions(SortKeywords, UniqKeywords):
    """The checked options of one run of `command`. Those that it does not take keep defaults."""

    command: str = "sort"
    shuffle_seed: int | None = None

    def __post_init__(self) -> None:
        for each in dataclasses.fields(self):
            _check_type(each.name.removeprefix("shuffle_"), each.type, getattr(self, each.name))
        self.line_keys()
        if self.top is not None and not 1 <= self.top < 1 << 62:
            raise UsageError(f"--top takes a number of records, 1 to 2**62 - 1, not {self.top}")
        for name in ("top", "unique_by") if self.check or self.merge else ():
            if getattr(self, name):
                raise UsageError(f"{flag(name)} does not go with {'-c' if self.check else '-m'}")
        if self.unique and self.unique_by_specs:
            raise UsageError("give only one of -u and --unique-by")
        for name, lines in (("--header", self.header), ("--footer", self.footer)):
            if lines < 0:
                raise UsageError(f"{name} takes a number of lines, not {lines!r}")
        if self.escape is not None and self.escape.lower() not in _ESCAPES:
            raise UsageError(f"--escape is backslash or quote, not {self.escape!r}")
        if self.comment_prefix is not None and not self.comment_prefix:
            raise UsageError("--comment-prefix cannot be empty, as every line starts so")
        if self.header and self.no_header:
            raise UsageError("give only one of --header and --no-header")
        if self.delimiter_byte in (b'"', b"\n", b"\r") or len(self.delimiter_byte) > 1:
            raise UsageError(
                f"--delimiter must be one byte, and no quote or line break, not {self.delimiter!r}"
            )
        if self.encoding is not None:
            _check_encoding(self.encoding)
        self.settings(SortSettings())
        if self.parallel is not None and self.parallel < 1:
            raise UsageError(f"--parallel must be at least 1, not {self.parallel}")
        if self.chunk_size is not None and (self.check or self.merge):
            raise UsageError(f"--chunk-size does not go with {'-c' if self.check else '-m'}")
        self._check_output()

    def _check_output(self) -> None:
        given, folders = [*["parts"] * self.parts, *self.of_output()], self.folder_flags
        if given and self.check:
            raise UsageError(f"{flag(given[0])} does not go with -c, which writes nothing")
        if (self.parts and folders[1:]) or {"--shards", "--file-size"} <= set(folders):
            raise UsageError(f"give only one of {folders[0]} and {folders[1]}")
        if self.to is not None and self.to.lower() not in _TABLES:
            raise UsageError(f"--to must be one of {', '.join(_TABLES)}, not {self.to!r}")
        if self.shards is not None and not 1 <= self.shards <= MOST_FILES:
            raise UsageError(f"--shards must be from 1 to {MOST_FILES:,}, not {self.shards}")
        if self.file_size is not None and self.file_bytes < KIB:
            raise UsageError(f"--file-size must be at least 1K, not {self.file_size}; try 256M")
        for column, _ in map(parse_column_type, self.column_type_specs):
            if column in self.partition_columns:
                raise UsageError(f"--column-type {column}: a folder's name has no type")

    def of_output(self) -> dict[str, object]:
        """The options that were set, by name, of those that say what the output's files hold."""
        fields = (
            f for f in dataclasses.fields(OutputOptions) if f.name not in ("parts", "overwrite")
        )
        return {f.name: value for f in fields if (value := getattr(self, f.name)) != f.default}

    @property
    def folder_flags(self) -> list[str]:
        """The flags that were given, of those which make the output a folder."""
        names = ("parts", "shards", "file_size", "partition_by")
        return [flag(name) for name in names if getattr(self, name) != getattr(OutputOptions, name)]

    @property
    def file_bytes(self) -> int:
        try:
            return parse_size(self.file_size or 0)
        except UsageError as error:
            raise UsageError(f"--file-size: {error}") from None

    @property
    def partition_columns(self) -> list[str]:
        return _listed(self.partition_by)

    @property
    def column_type_specs(self) -> list[str]:
        return _listed(self.column_type)

    @property
    def named_columns(self) -> list[str]:
        """What a header should have: the keys, or else the columns that other options name."""
        typed = (spec.rpartition("=")[0] for spec in self.column_type_specs)
        others = [] if self.by_specs else [*self.partition_columns, *typed]
        return [*self.by_specs, *self.unique_by_specs, *others]

    @property
    def by_specs(self) -> list[str]:
        return _listed(self.by)

    @property
    def unique_by_specs(self) -> list[str]:
        return _listed(self.unique_by)

    @property
    def names_keys(self) -> bool:
        """Whether some key is a column's name. `--unique-by 2` may be a field of a line."""
        return bool(self.by_specs) or any(not e[:1].isdigit() for e in self.unique_by_specs)

    @property
    def is_grouped(self) -> bool:
        """Whether repeats are dropped by hashing, before the sort."""
        return self.command == "uniq" or bool(self.unique_by_specs)

    @property
    def is_keyless(self) -> bool:
        """Whether a table is opened with no keys at all, rather than with each column as one."""
        return self.command in ("compact", "shuf") and not self.by_specs

    @property
    def null_markers(self) -> list[str]:
        return _listed(self.null)

    @property
    def prefix(self) -> bytes:
        return self.as_read(self.header_prefix or "")

    @property
    def comment(self) -> bytes:
        return self.as_read(self.comment_prefix or "")

    @property
    def backslash(self) -> bool | None:
        """Whether backslashes escape, if that was said."""
        return None if self.escape is None else _ESCAPES[self.escape.lower()]

    @property
    def encoding_as_read(self) -> str:
        """The codec of the bytes that are sorted."""
        name = codecs.lookup(self.encoding or "utf-8").name
        return name if keeps_ascii(name) and name != "utf-8-sig" else "utf-8"

    def as_read(self, text: str | bytes) -> bytes:
        """`text` as it would be among the bytes that are sorted."""
        try:
            if self.encoding_as_read == "utf-8" and self.encoding:
                os.fsdecode(text).encode(self.encoding, "surrogateescape")  # as the output must
            return os.fsdecode(text).encode(self.encoding_as_read, "surrogateescape")
        except UnicodeError:
            raise UsageError(f"{text!r} cannot be written in --encoding {self.encoding}") from None

    @property
    def delimiter_byte(self) -> bytes:
        given = os.fsencode(self.delimiter or "")
        return _DELIMITER_NAMES.get(given.lower(), given)

    def line_keys(self) -> tuple[LineKey, ...]:
        return line_keys(_listed(self.key), self.field_separator, self)

    def given(self) -> dict[str, object]:
        """The options that were set, by name, of those that a format may take or refuse."""
        groups = (OrderingOptions, KeyOptions, FormatOptions)
        fields = (each for group in groups for each in dataclasses.fields(group))
        return {f.name: value for f in fields if (value := getattr(self, f.name)) != f.default}

    def settings(self, defaults: SortSettings) -> SortSettings:
        return defaults.override(chunk_size=self.chunk_size, batch_size=self.batch_size)

    @property
    def filters(self) -> tuple[list[str], list[str]]:
        return _listed(self.include), _listed(self.exclude)

    @property
    def store(self) -> str | None:
        return None if self.temporary_directory is None else os.fsdecode(self.temporary_directory)

    @property
    def memory(self) -> int | None:
        """`buffer_size` in bytes. As for GNU sort, it may be a share, and a bare number is KiB."""
        if self.buffer_size is None:
            return None
        if not str(self.buffer_size).endswith("%"):
            try:
                return parse_size(self.buffer_size, bare=KIB)
            except UsageError as error:
                raise UsageError(f"-S: {error}") from None
        if not (share := str(self.buffer_size)[:-1]).isdecimal():
            raise UsageError(f"-S: {self.buffer_size!r} is not a share; write it like 50%")
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") * int(share) // 100


def _check_type(name: str, annotation: Any, value: object) -> None:
    kinds = tuple(typing.get_origin(each) or each for each in typing.get_args(annotation))
    kinds = tuple(tuple if kind is Sequence else kind for kind in kinds)  # bytes are no list
    if not isinstance(value, kinds or annotation):
        wanted = [kind.__name__ for kind in kinds or [annotation] if kind is not type(None)]
        raise UsageError(
            f"{name}= takes {' or '.join(wanted).replace('tuple', 'list')}, not {value!r}"
        )


def _listed(specs: str | int | Sequence[str | int]) -> list[str]:
    return [str(specs)] if isinstance(specs, str | int) else list(map(str, specs))


def _check_encoding(name: str) -> None:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise UsageError(f"--encoding {name} is unknown; try utf-16, cp1252 or cp932") from None


def flag(name: str) -> str:
    """An option's name on the command line."""
    return "--" + name.replace("_", "-")
