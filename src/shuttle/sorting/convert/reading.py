"""Reads rows of CSV and JSON Lines as columns: first to profile them, and then as Arrow tables."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from shuttle.buffers import new_bytes
from shuttle.errors import UsageError
from shuttle.kernels.jit import Bytes, Offsets
from shuttle.kernels.scratch import SLACK, Scratch
from shuttle.sizes import KIB, MIB
from shuttle.sorting import conversion as kinds
from shuttle.sorting.cells.spec import listing
from shuttle.sorting.cells.text import empty_listed, lookup_of
from shuttle.sorting.chunks import Loaded
from shuttle.sorting.conversion import ColumnProfile, Conversion, Path, add_profiles
from shuttle.sorting.convert import kernels
from shuttle.sorting.convert.arrays import (
    array_of,
    arrow_type,
    as_given,
    compute,
    distinct,
    joined_items,
    strings_of,
    texts_of,
)
from shuttle.sorting.convert.kernels import Flags
from shuttle.sorting.formats.base import Format, lines_of
from shuttle.sorting.formats.csv import Csv, as_utf8, letter_sizes
from shuttle.sorting.formats.jsonl import JsonLines, check_lines
from shuttle.sorting.formats.table import column_index, matching, unknown_column
from shuttle.sorting.kernels.csv import Dialect, unquote
from shuttle.sorting.writers import Texts, in_pieces

_MOST_CELLS = 1 << 20  # in one batch
_FIRST_LINES = 16  # which suggest the names that the others have
_NONE = 1 << 62
_NO_PROFILE = np.array([0, 0, _NONE, 0, 0, 0, _NONE])
_SURELY_TEXT = 100  # a column with this many more texts than values is profiled no further
_LONGEST_EXAMPLE = 40
_OPEN_BRACE, _QUOTE, _NEWLINE, _NULL = b'{"\nn'
_BLANK_LINE = re.compile(rb"^[ \t\r]*\n", re.MULTILINE)
REST = "\0rest"  # the column of all of a JSON object but for its partition columns


class _RowError(Exception):
    """A problem at a position in the records, as they are in UTF-8."""


class TextCells(NamedTuple):
    """Cell i is `data[begins[i]:ends[i]]`, or null unless `valid[i]`. Its row is at `places[i]`.

    Cells of JSON are whole values, with their quotes. Those of CSV have lost theirs.
    """

    data: Bytes
    begins: Offsets
    ends: Offsets
    valid: Flags
    places: Offsets

    def taken(self, rows: Offsets | Flags | slice) -> "TextCells":
        return TextCells(self.data, *(each[rows] for each in self[1:]))  # type: ignore[arg-type]

    def text(self, row: int) -> str:
        return self.data[self.begins[row] : self.ends[row]].tobytes().decode(errors="replace")

    def gathered(self, unescape: bool = False) -> Texts:
        out = new_bytes(int(self.ends.sum() - self.begins.sum()) + SLACK)
        starts = np.empty(len(self.valid) + 1, np.int64)
        kernels.gather(self.data, self.begins, self.ends, unescape, out, starts)
        return Texts(out, starts)

    def without(self, markers: bytes) -> "TextCells":
        """With the cells that are among `markers`, a `listing`, as nulls."""
        if not markers:
            return self
        ends, lookup = np.empty_like(self.ends), lookup_of(markers, False)
        empty_listed(self.data, self.begins, self.ends, len(ends), lookup, ends)
        return self._replace(ends=ends, valid=self.valid & (ends == self.ends))


@dataclass(frozen=True)
class TextReader(ABC):
    """Reads one format's records for a `conversion`, into tables of about `table_size` bytes."""

    conversion: Conversion
    table_size: int

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """The columns, which JSON shows only once it is profiled."""

    @abstractmethod
    def _profile(self, piece: Loaded, text: Loaded) -> None:
        """Add the cells of `text`, which is `piece` in UTF-8, to its evidence."""

    @abstractmethod
    def _columns(self, text: Loaded, names: Sequence[str]) -> Iterator[list[TextCells]]:
        """The cells of some columns, a batch of rows at a time."""

    @abstractmethod
    def _column(self, name: str) -> str:
        """The column that an option means by `name`."""

    @property
    def _is_json(self) -> bool:
        return self.conversion.source == "jsonl"

    @cached_property
    def partition_columns(self) -> list[str]:
        return list(map(self._column, self.conversion.partition_by))

    @cached_property
    def _given_types(self) -> dict[str, str]:
        return {self._column(name): kind for name, kind in self.conversion.column_types}

    @cached_property
    def schema(self) -> pa.Schema:
        given = {name: arrow_type(kind) for name, kind in self._given_types.items()}
        names = (name for name in self.names if name not in self.partition_columns)
        return pa.schema([(name, given.get(name) or self._type((name,))) for name in names])

    def profiled(self, pieces: Iterable[Loaded]) -> Iterator[Loaded]:
        """The pieces of input, whose cells go into their evidence once the sort has had them."""
        for piece in pieces:
            yield piece
            self._profile_piece(piece)

    def _profile_piece(self, piece: Loaded) -> None:
        text = self._in_utf8(piece)
        try:
            if not kernels.is_ascii(text.data, text.size):
                str(text.data[: text.size].data, "utf-8")
            return self._profile(piece, text)
        except UnicodeDecodeError as error:
            place, problem = error.start, "this is not UTF-8; name its --encoding"
        except _RowError as error:
            place, problem = error.args
        raise piece.error(int(self._as_read(piece, text, np.array([place]))[0]), problem)

    def tables(self, records: Iterable[Bytes]) -> Iterator[pa.Table]:
        schema, given = self.schema, self._given_types
        # Each column costs a few calls, however few its rows.
        for piece in in_pieces(records, min(self.table_size + 32 * KIB * len(schema), 16 * MIB)):
            for columns in self._columns(self._in_utf8(piece), schema.names):
                pairs = zip(columns, schema, strict=True)
                arrays = [
                    self._array(cells, each.type, each.name in given) for cells, each in pairs
                ]
                yield pa.Table.from_arrays(arrays, schema=schema)

    def partition_values(self, piece: Loaded) -> tuple[Offsets, list[pa.Array]]:
        text, starts, arrays = self._in_utf8(piece), [], []
        for batch in self._columns(text, self.partition_columns):
            starts.append(batch[0].places.copy())
            arrays.append([self._array(cells, pa.string()) for cells in batch])
        places = self._as_read(piece, text, np.concatenate([*starts, [text.size]]))
        return places, [pa.concat_arrays(column) for column in zip(*arrays, strict=True)]

    def _as_read(self, piece: Loaded, text: Loaded, places: Offsets) -> Offsets:
        """Where the `places` in `text` are in `piece`, of which that is the UTF-8."""
        if text.size == piece.size:
            return places
        sizes = letter_sizes(self.conversion.encoding)[piece.data[: piece.size]]
        return sizes.cumsum().searchsorted(places, "right")

    def _in_utf8(self, piece: Loaded) -> Loaded:
        if self.conversion.encoding == "utf-8":
            return piece
        text = as_utf8(piece.data[: piece.size].tobytes(), self.conversion.encoding)
        return replace(Loaded.of(text, piece.origins), evidence=piece.evidence)

    @cached_property
    def _children(self) -> dict[Path, list[Path]]:
        children = defaultdict(list)
        for path in self.conversion.profiles:
            children[path[:-1]].append(path)
        return children

    def _type(self, path: Path) -> pa.DataType:
        conversion = self.conversion
        profile = conversion.profiles.get(path, ColumnProfile())
        name, children = profile.type_name(self._is_json), self._children[path]
        if conversion.to == "csv":
            return pa.json_() if profile.kinds & kinds.OPAQUE else pa.string()
        if conversion.to == "jsonl":
            # Numbers keep their spelling, where JSON has it too.
            is_number = name != "string" and profile.kinds & kinds.NUMBER
            if self._is_json or (is_number and not profile.kinds & kinds.NOT_FINITE):
                return pa.json_()
            return arrow_type(name) if is_number or name == "bool" else pa.string()
        if name == "list" and children:
            return pa.list_(self._type(children[0]))
        if name == "struct" and 0 < len(children) <= kinds.MOST_FIELDS:
            return pa.struct([(child[-1], self._type(child)) for child in children])
        return pa.json_() if name in ("list", "struct") else arrow_type(name)

    def _array(self, cells: TextCells, kind: pa.DataType, is_given: bool = False) -> pa.Array:
        """The cells as `kind`. Unless that `is_given`, their profile has shown that they fit."""
        if kind == pa.string():
            return strings_of(cells.gathered(self._is_json), cells.valid)
        valid = cells.valid & (cells.ends > cells.begins)
        if isinstance(kind, pa.JsonType):
            return pa.ExtensionArray.from_storage(kind, strings_of(cells.gathered(), valid))
        if types.is_list(kind):
            members = Members.of(cells)
            firsts = members.rows.searchsorted(np.arange(len(valid) + 1)).astype(np.int32)
            items = self._array(members.values, kind.value_type)
            return array_of(kind, valid, firsts, children=[items])
        if types.is_struct(kind):
            fields = _fields(cells, [field.name for field in kind])
            arrays = [self._array(own, f.type) for own, f in zip(fields, kind, strict=True)]
            return array_of(kind, valid, children=arrays)
        if not is_given and (values := _parsed(cells, kind)) is not None:
            return array_of(kind, valid, values)
        texts = cells.gathered(self._is_json)
        strings = strings_of(texts, valid & (np.diff(texts.starts) > 0))
        strings = compute().ascii_trim_whitespace(strings) if is_given else strings
        if types.is_integer(kind) and (texts.view == ord(".")).any():  # pandas writes 7.0
            strings = compute().replace_substring_regex(strings, r"\.0*$", "")
        return as_given(strings, kind) if is_given else strings.cast(kind)

    def _check_type(self, cells: TextCells, name: str, kind: str) -> None:
        """Refuse the first cell that is not of the type which was given for its column."""

        def fits(count: int) -> bool:
            try:
                self._array(cells.taken(slice(count)), arrow_type(kind), True).validate(full=True)
            except pa.ArrowInvalid:
                return False
            return True

        good, bad = 0, len(cells.valid)
        if fits(bad):
            return
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (middle, bad) if fits(middle) else (good, middle)
        raise _RowError(
            cells.places[good],
            f"{cells.text(good)[:_LONGEST_EXAMPLE]!r} in column {name!r} is no {kind}; give "
            "another --column-type, or --null if it stands for no value",
        )

    def _profile_of(self, cells: TextCells) -> ColumnProfile:
        words, row, count = _NO_PROFILE.copy(), -1, len(cells.valid)
        while (row := kernels.profile_cells(*cells[:4], row + 1, self._is_json, words)) < count:
            text = cells.text(row)
            if math.isinf(number := float(text)) or not _prints_as(number, text):
                words[kernels.KINDS] |= kinds.INEXACT
        seen, whole, least, most, values, texts, first = words.tolist()
        example = cells.text(first)[:_LONGEST_EXAMPLE] if texts else ""
        example = example.strip('"') if self._is_json else example
        return ColumnProfile(seen, whole, (least, most) if most else (), values, texts, example)


@dataclass(frozen=True)
class CsvReader(TextReader):
    format: Csv

    @cached_property
    def names(self) -> list[str]:
        """A column with no name, or with an earlier one's, is named by its place."""
        given, names = [name.strip() for name in self.format.names], dict[str, None]()
        if any("\ufffd" in name for name in given):
            raise UsageError("the header is not UTF-8; name its --encoding")
        for place, name in enumerate(given, 1):
            name = name or f"column{place}"
            while name in names or (name != given[place - 1] and name in given):
                name = f"{name}_{place}"
            names[name] = None
        return list(names)

    def _column(self, name: str) -> str:
        return self.names[column_index(name, self.names, "the table")]

    def _profile(self, piece: Loaded, text: Loaded) -> None:
        profiles, given = piece.evidence.profiles, self._given_types

        def is_open(name: str) -> bool:
            profile = profiles.get((name,))
            return not profile or profile.texts < profile.values + _SURELY_TEXT

        infers = self.conversion.infers_types
        names = [name for name in self.names if name in given or (infers and is_open(name))]
        for columns in self._columns(text, names) if names else ():
            for name, cells in zip(names, columns, strict=True):
                if name in given:
                    self._check_type(cells, name, given[name])
                elif name not in self.partition_columns:
                    add_profiles(profiles, [((name,), self._profile_of(cells))])

    @cached_property
    def _dialect(self) -> Dialect:
        """A header such as `id, name` shows that spaces after a delimiter are no part of a cell."""
        later = self.format.names[1 : self.format.width - self.format.added]
        is_spaced = bool(later) and all(name.startswith(" ") for name in later)
        return self.format.dialect._replace(spaces=self.format.spaces or is_spaced)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.names)}

    def _columns(self, text: Loaded, names: Sequence[str]) -> Iterator[list[TextCells]]:
        format, nulls = self.format, self.conversion.nulls
        markers = listing(marker.encode(errors="surrogateescape") for marker in nulls)
        places = [self._places[name] for name in names]
        for batch in format.checked_rows(text, places):
            rows, count, columns = batch.rows, len(batch.widths), []
            unescapes = format.escapes and format.quotes is False
            for first in range(0, len(names) * rows.room, rows.room) if count else ():
                begins, ends = rows.begins[first:][:count], rows.ends[first:][:count]
                cells = TextCells(text.data, begins, ends, ends > begins, rows.starts[:count])
                if self._dialect.spaces or (batch.quoted and (text.data[begins] == _QUOTE).any()):
                    cells = self._unquoted(cells)
                cells = cells.without(markers)
                if "" in nulls:
                    cells = cells._replace(valid=cells.ends > cells.begins)
                columns.append(self._unescaped(cells) if unescapes else cells)
            if count:
                yield columns

    def _unquoted(self, cells: TextCells) -> TextCells:
        data, begins, ends, valid, _ = cells
        out = np.empty(ends.sum() - begins.sum() + SLACK, np.uint8)
        is_quoted = valid & (data[ends - 1] == _QUOTE)
        unquote(data, begins, ends, len(valid), self._dialect, out)
        return cells._replace(data=out, valid=is_quoted | (ends > begins))

    def _unescaped(self, cells: TextCells) -> TextCells:
        """Without the backslashes that hide a delimiter, a line break or each other."""
        hidden = rf"\\([\\\r\n\x{self.format.delimiter[0]:02x}])"
        strings = strings_of(cells.gathered(), np.ones_like(cells.valid))
        texts = texts_of(compute().replace_substring_regex(strings, hidden, r"\1"))
        return cells._replace(data=texts.data, begins=texts.starts[:-1], ends=texts.starts[1:])


class Members(NamedTuple):
    """The `values` within some JSON objects or arrays, with the row and the name of each."""

    rows: Offsets
    names: TextCells
    values: TextCells

    @classmethod
    def of(cls, cells: TextCells) -> "Members":
        data = cells.data
        out = np.empty((np.sum(cells.ends - cells.begins) // 2 + 1, kernels.MEMBER), np.int64)
        count = kernels.split_values(data, cells.begins, cells.valid, out.ravel())
        rows, name_begins, name_ends, begins, ends = out[:count].T.copy()
        valid = data[begins] != _NULL
        names = TextCells(data, name_begins, name_ends, np.ones_like(valid), name_begins)
        return cls(
            rows, names, TextCells(data, begins, np.where(valid, ends, begins), valid, begins)
        )

    def by_name(self) -> dict[str, Offsets]:
        """For each name, in the order of their first use, the places of its values."""
        spellings, codes = distinct(strings_of(self.names.gathered(), self.names.valid))
        numbers: dict[str, int] = {}
        own = [numbers.setdefault(json.loads(each or ""), len(numbers)) for each in spellings]
        named = np.array(own, np.min_scalar_type(len(own)))[codes]
        order = named.argsort(kind="stable")
        edges = named[order].searchsorted(np.arange(len(numbers) + 1)).tolist()
        return {name: order[a:b] for name, (a, b) in zip(numbers, pairwise(edges), strict=True)}

    def columns(self, names: Sequence[str], places: Offsets) -> list[TextCells]:
        """The value of each name in each of the rows at `places`: null where there is none."""
        found, columns = self.by_name(), []
        for name in names:
            own = found.get(name, places[:0])
            begins, ends = np.zeros((2, len(places)), np.int64)
            rows = self.rows[own]
            begins[rows], ends[rows] = self.values.begins[own], self.values.ends[own]
            columns.append(TextCells(self.values.data, begins, ends, ends > begins, places))
        return columns


@dataclass(frozen=True)
class JsonReader(TextReader):
    """Unless the format `is_checked` JSON, it is plain lines, which may be broken or blank."""

    is_checked: bool

    def profiled(self, pieces: Iterable[Loaded]) -> Iterator[Loaded]:
        for piece in super().profiled(pieces):
            if not self.is_checked:
                check_lines(piece)
                text, blank = _BLANK_LINE.subn(b"", piece.data[: piece.size].tobytes())
                piece.evidence.blank_rows += blank
                piece = replace(Loaded.of(text, piece.origins), evidence=piece.evidence)
            yield piece

    @property
    def _keeps_objects(self) -> bool:
        """Whether objects are written as they are, but for their partition columns."""
        return self.conversion.to == "jsonl" and not self.conversion.column_types

    @cached_property
    def names(self) -> list[str]:
        return [REST] if self._keeps_objects else self._found

    @cached_property
    def _found(self) -> list[str]:
        return [str(path[0]) for path in self._children[()]]

    def _column(self, name: str) -> str:
        if len(found := matching(name, self._found)) != 1:
            raise unknown_column(name, self._found, "the table")
        return self._found[found[0]]

    @cached_property
    def _markers(self) -> bytes:
        strings = (json.dumps(marker, ensure_ascii=False) for marker in self.conversion.nulls)
        return listing(each.encode(errors="replace") for each in (*self.conversion.nulls, *strings))

    def _profile(self, piece: Loaded, text: Loaded) -> None:
        profiles, conversion = piece.evidence.profiles, self.conversion
        lines = _lines(text)
        for row in np.flatnonzero(text.data[lines.begins] != _OPEN_BRACE).tolist():
            lines.valid[row] = bool(line := lines.text(row).lstrip())
            if line and not line.startswith("{"):
                raise _RowError(lines.places[row], "this is no JSON object, so it has no columns")
        for name, cells in self._values(lines, [str(p[0]) for p in profiles if len(p) == 1]):
            cells = cells.without(self._markers)
            given = [kind for column, kind in conversion.column_types if matching(column, [name])]
            if any(matching(column, [name]) for column in conversion.partition_by):
                given = ["string"]
            if given:
                self._check_type(cells, name, given[-1])
            if not (given or self._keeps_objects):
                self._profile_values(cells, (name,), profiles)
            elif given or len(profiles) < kinds.MOST_FIELDS:  # enough to list in an error
                profiles.setdefault((name,), ColumnProfile())
            if len(profiles) > kinds.MOST_COLUMNS:
                raise _RowError(
                    cells.places[0],
                    f"the table has over {kinds.MOST_COLUMNS:,} columns and fields by now; "
                    "--column-type NAME=json keeps a column's values whole",
                )

    def _values(self, lines: TextCells, known: list[str]) -> Iterator[tuple[str, TextCells]]:
        """Each name that the lines may have, with its values."""
        first = Members.of(lines.taken(slice(_FIRST_LINES))).by_name()
        known = list(dict.fromkeys([*known, *filter(_is_unicode, first)]))
        if columns := _known_fields(lines, known):
            yield from zip(known, columns, strict=True)
            return
        members = Members.of(lines)
        for name, own in members.by_name().items():
            cells = members.values.taken(own)
            if len(repeats := np.flatnonzero(np.diff(members.rows[own]) == 0)):
                raise _RowError(cells.places[repeats[0]], f"this object has {name!r} twice")
            if not _is_unicode(name):
                raise _RowError(cells.places[0], f"UTF-8 cannot hold the name {name!r}")
            yield name, cells

    def _profile_values(
        self, cells: TextCells, path: Path, profiles: dict[Path, ColumnProfile]
    ) -> None:
        add_profiles(profiles, [(path, self._profile_of(cells))])
        name = profiles[path].type_name(is_json=True)
        is_nested = name in ("list", "struct") and self.conversion.to == "parquet"
        if not is_nested or len(path) >= kinds.DEEPEST:
            return
        members = Members.of(cells)
        if name == "list":
            self._profile_values(members.values, (*path, None), profiles)
            return
        fields = members.by_name()
        known = {each[-1] for each in profiles if each[:-1] == path}
        repeats = any((np.diff(members.rows[own]) == 0).any() for own in fields.values())
        if repeats or len(known | set(fields)) > kinds.MOST_FIELDS or not _is_unicode(*fields):
            profiles[path] += ColumnProfile(kinds.OPAQUE)
            return
        for field, own in fields.items():
            self._profile_values(members.values.taken(own), (*path, field), profiles)

    def _columns(self, text: Loaded, names: Sequence[str]) -> Iterator[list[TextCells]]:
        lines = _lines(text)
        every = self._found if len(self._found) <= kinds.MOST_FIELDS else names
        step = max(_MOST_CELLS // max(len(every), 1), 1)
        for first in range(0, len(lines.valid), step):
            batch = lines.taken(slice(first, first + step))
            if names == [REST]:
                yield [self._rest(batch)]
                continue
            fields = dict(zip(every, _fields(batch, every), strict=True))
            yield [fields[name].without(self._markers) for name in names]

    def _rest(self, lines: TextCells) -> TextCells:
        members = Members.of(lines)
        kept, found = np.ones_like(members.values.valid), members.by_name()
        for name in found.keys() & self.partition_columns:
            kept[found[name]] = False
        ends = members.values.ends + len("null") * ~members.values.valid
        items = members.names._replace(ends=ends).taken(kept).gathered()
        firsts = members.rows[kept].searchsorted(np.arange(len(lines.valid) + 1))
        objects = joined_items(items, firsts, b"{}")
        return lines._replace(
            data=objects.data, begins=objects.starts[:-1], ends=objects.starts[1:]
        )


def _parsed(cells: TextCells, kind: pa.DataType) -> NDArray[Any] | None:
    """The values of cells whose profile is of `kind`, unless it takes Arrow to parse them."""
    values = np.empty(len(cells.valid), np.int64)
    if kind == pa.float64():
        return values if kernels.parse_floats(*cells[:3], values.view(np.float64)) else None
    if types.is_temporal(kind):
        kernels.parse_moments(*cells[:3], values)
        return values.astype(np.int32) if kind == pa.date32() else values
    if kind != pa.int64() and not (types.is_decimal(kind) and kind.precision <= 18):
        return None
    kernels.parse_scaled(*cells[:3], getattr(kind, "scale", 0), values)
    return values if kind == pa.int64() else np.column_stack([values, values >> 63])


def _fields(objects: TextCells, names: Sequence[str]) -> list[TextCells]:
    """The value of each name in each of the objects: null where there is none."""
    return _known_fields(objects, names) or Members.of(objects).columns(names, objects.places)


def _known_fields(objects: TextCells, names: Sequence[str]) -> list[TextCells] | None:
    """As `_fields` but quickly, unless the names are many or an object has another."""
    if not 0 < len(names) <= kinds.MOST_FIELDS or len(names) * len(objects.valid) > _MOST_CELLS:
        return None
    data, rows, _, valid, places = objects
    spelt = Texts.of([json.dumps(name, ensure_ascii=False).encode() for name in names])
    out = np.zeros((len(names), 2, len(valid)), np.int64)
    if not kernels.split_fields(data, rows, valid, spelt.data, spelt.starts, out.ravel()):
        return None
    return [TextCells(data, begins, ends, ends > begins, places) for begins, ends in out]


def _lines(text: Loaded) -> TextCells:
    starts = next(lines_of(text, _NEWLINE, text.size, Scratch()), np.zeros(1, np.int64))
    valid = np.ones(len(starts) - 1, np.bool_)
    return TextCells(text.data, starts[:-1], starts[1:], valid, starts[:-1])


def _is_unicode(*names: str) -> bool:
    text = "".join(names)
    return text.encode(errors="replace").decode() == text


def _prints_as(number: float, text: str) -> bool:
    """Whether `number` is `text`, to as many digits as that has."""
    try:
        exact = Decimal(text)
    except ArithmeticError:
        return False
    return Decimal(f"{number:.{len(exact.as_tuple().digits) - 1}e}") == exact


def text_reader(format: Format, conversion: Conversion, table_size: int = MIB) -> TextReader:
    if isinstance(format, Csv):
        return CsvReader(conversion, table_size, format)
    return JsonReader(conversion, table_size, is_checked=isinstance(format, JsonLines))
