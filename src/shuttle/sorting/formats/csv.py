"""Delimited text with quotes: CSV, TSV and their kin."""

import functools
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shuttle.errors import InputError
from shuttle.kernels.jit import Offsets, Words
from shuttle.kernels.scratch import Scratch
from shuttle.sorting.cells.column import ColumnFormat, by_option
from shuttle.sorting.cells.evidence import Evidence
from shuttle.sorting.chunks import Framing, Loaded
from shuttle.sorting.formats.base import Opened
from shuttle.sorting.formats.counts import count_name, only_keys, with_counts
from shuttle.sorting.formats.csv_header import DELIMITERS, CsvHeader, read_header
from shuttle.sorting.formats.table import (
    Cells,
    Table,
    as_spelt,
    column_index,
    column_keys,
    count_keys,
    grouping_keys,
    matching,
    refuse_second_header,
    room_for_rows,
    with_spellings,
)
from shuttle.sorting.hive import folder_columns, widen
from shuttle.sorting.inputs import Input, RecordError
from shuttle.sorting.kernels import csv as kernels
from shuttle.sorting.kernels.entries import FIELDS, SIZE, Entries
from shuttle.sorting.options import SortOptions
from shuttle.sorting.quoting import unclosed_quote

_QUOTE, _BACKSLASH, _RETURN = b'"\\\r'
_ROWS_AT_ONCE = 1 << 14
_CHECKED_AT_ONCE = (1 << 16) - 72  # columns a power of two apart would share lines of the cache
_WHICH_ESCAPE = (
    "a backslash here could escape what follows it, or be text; give --escape backslash or "
    "--escape quote, and --no-quotes too if cells are never in quotes"
)
_NO_ROW = (
    "this line is no row; --comment-prefix moves such lines to the top, --footer N keeps the last "
    "N lines last, and --no-header sorts them as rows"
)
_WHERE_ESCAPE = (
    "a backslash outside quotes could escape what follows it, or be text; give --no-quotes if "
    "cells are never in quotes, or else --quotes"
)


class _RowBatch(NamedTuple):
    """Some rows, with the number of cells in each. `quoted` if any has a quote."""

    rows: kernels.Rows
    widths: Offsets
    blank: int
    size: int
    quoted: bool


@dataclass(frozen=True, kw_only=True)
class Csv(Table):
    """`columns` has the index of each key's column, out of `width`. `quotes` is as given.

    The last `added` columns come from folders. `escapes` and `spaces` are as in `Dialect`; if
    `guessed`, no option set the first. A key's text is in `encoding`, if that is not UTF-8.
    """

    delimiter: bytes
    ending: bytes
    columns: tuple[int, ...]
    width: int
    quotes: bool | None
    added: int = 0
    escapes: bool = False
    guessed: bool = False
    spaces: bool = False
    encoding: str | None = None
    rows_only: bool = False  # a line of one cell is an error
    names: tuple[str, ...] = ()  # of the columns; "" where there is no header

    @property
    def framing(self) -> Framing:
        lines = self.quotes is False and not self.escapes
        return replace(self._rows, delimiter=None) if lines else self._rows

    @property
    def _rows(self) -> Framing:
        return Framing(
            self.ending[-1:],
            closing=self.ending,
            delimiter=self.delimiter[0],
            quotes=self.quotes is not False,
            escapes=self.escapes,
            spaces=self.spaces,
        )

    @property
    def dialect(self) -> kernels.Dialect:
        return self._rows.dialect

    @property
    def separator(self) -> bytes | None:
        return self.delimiter if self.width > 1 else None

    def second_guess(self, text: bytes) -> Self | None:
        if self.quotes is False:
            return None
        if not self.spaces and self._spaced_quote.search(text):
            return replace(self, spaces=True)
        return replace(self, escapes=not self.escapes) if self.guessed and b'\\"' in text else None

    def settled(self, evidence: Evidence, final: bool) -> Self:
        settled = super().settled(evidence, final)
        for column, column_format in zip(self._columns(evidence), self.column_formats, strict=True):
            key, cell = column.key, column.seen.get("WORD")
            is_name = final and cell and matching(key.column, [cell.text.lstrip("\ufeff")])
            if (
                cell
                and is_name
                and column_format.holds
                and not key.strays_last
                and any(column.notes())
            ):
                name, offset = cell.place
                raise RecordError(
                    name,
                    offset,
                    "this row repeats the header, as when files are joined; name those files as "
                    f"inputs, or give {by_option(key, strays_last=True)} to put such rows last",
                )
        return settled

    def entries(self, chunk: Loaded, most: int, scratch: Scratch) -> Iterator[Entries]:
        distinct = sorted(set(self.columns))
        for batch in self._batches(chunk, self.width, distinct, most, scratch):
            rows, count = batch.rows, len(batch.widths)
            chunk.evidence.blank_rows += batch.blank
            firsts = {column: slot * rows.room for slot, column in enumerate(distinct)}
            columns = []
            for index, first in enumerate(map(firsts.__getitem__, self.columns)):
                cells = Cells(chunk.data, rows.begins[first:], rows.ends[first:])
                if batch.quoted or self.spaces or self.encoding:
                    cells = self._texts(cells, count, batch.size, scratch)
                columns.append(self._encode(chunk, index, cells, rows.starts, count, scratch))
            records = Entries(chunk.data, rows.table, rows.starts, count, False)
            if self.counted:
                raw, glue = (chunk.data, rows.begins, rows.ends), [self.delimiter] * len(columns)
                glue = [b"", *glue[1:], self.delimiter + self.ending]
                records = only_keys(records, raw, [firsts[c] for c in self.columns], glue, scratch)
            yield self._entries(records, columns, scratch)

    def with_counts(self, entries: Entries, counts: Words, scratch: Scratch) -> Loaded:
        return with_counts(entries, counts, len(self.ending), scratch)

    def of_counts(self) -> Self:
        names = [self.names[column] for column in self.columns]
        names.append(count_name(names) if any(self.names) else "")
        return replace(
            self,
            unique=False,
            counted=False,
            keys=count_keys(names),
            column_formats=(ColumnFormat.default(self.semicolon),) * len(names),
            columns=(len(names) - 1, *range(len(names) - 1)),
            width=len(names),
            added=0,
            names=tuple(names),
        )

    def checked_rows(self, chunk: Loaded, columns: Sequence[int]) -> Iterator[_RowBatch]:
        """The rows of a chunk that `entries` has taken, with the cells of `columns`."""
        return self._batches(chunk, self.width, columns, _CHECKED_AT_ONCE, Scratch(), checks=False)

    def _widen(self, chunk: Loaded) -> Loaded:
        width, places, gaps = self.width - self.added, [], []
        for rows, widths, *_ in self._batches(chunk, width, [width - 1], _ROWS_AT_ONCE, Scratch()):
            ends = rows.ends[: len(widths)]
            is_short = widths < width
            places.append(ends - (is_short & (chunk.data[ends - 1] == _RETURN)))
            gaps.append(1 + is_short * (width - widths))
        none = np.empty(0, np.int64)
        return widen(chunk, np.hstack([none, *places]), np.hstack([none, *gaps]), self.delimiter[0])

    def _batches(
        self,
        chunk: Loaded,
        width: int,
        columns: Sequence[int],
        most: int,
        scratch: Scratch,
        checks: bool = True,
    ) -> Iterator[_RowBatch]:
        """The rows of a table of `width`, with the cells of `columns`, valid until the next."""
        dialect = self.dialect
        slots = np.full(width, -1)
        slots[list(columns)] = np.arange(len(columns))
        rows = room_for_rows(min(most, chunk.size), max(len(self.keys), len(columns), 1), scratch)
        widths = scratch.take("widths", rows.room, np.int64)
        end, lenient = 0, checks and chunk.is_sample
        while (start := end) < chunk.size:
            count, blank, end, seen, beyond = kernels.find_rows(
                chunk.data, start, chunk.size, dialect, slots, lenient, rows, widths
            )
            batch = _RowBatch(rows, widths[:count], blank, end - start, bool(seen & kernels.QUOTES))
            if not checks:
                yield batch
                continue
            if seen & kernels.QUOTES and not chunk.is_sample:
                self._check_quotes(chunk, start, end, bool(seen & kernels.QUOTED_BREAKS))
            if beyond >= 0:
                text = chunk.data[start:end].tobytes()
                raise chunk.error(beyond, self._too_wide(width, text, is_first=count == 1))
            if seen & kernels.SHORT_ROWS and self.rows_only and (lone := widths[:count] == 1).any():
                raise chunk.error(int(rows.starts[lone.argmax()]), _NO_ROW)
            if seen & kernels.SHORT_ROWS and self._backslash_doubt:
                self._check_short_rows(chunk, rows, widths[:count] < width)
            if seen & kernels.SHORT_ROWS and seen & kernels.QUOTES and not self.spaces:
                self._check_spaced_quotes(chunk, np.append(rows.starts[:count], end))
            yield batch

    def _check_quotes(self, chunk: Loaded, start: int, end: int, has_breaks: bool) -> None:
        def refuse(held: int, wary: bool, problem: str | None) -> None:
            quote = kernels.first_runaway(chunk.data, start, end, self.dialect, held, wary)
            if quote >= 0:
                place = chunk.locate(quote)
                raise RecordError(*place, problem) if problem else unclosed_quote(*place)

        if self.guessed and kernels.has_escaped_quote(chunk.data, start, end):
            refuse(_BACKSLASH, False, _WHICH_ESCAPE)
        if has_breaks:
            refuse(self.ending[-1], False, None)
        # Most TSV is written with no quoting, so two ditto marks must not glue rows together.
        if has_breaks and self.delimiter == b"\t" and self.quotes is None:
            refuse(
                self.ending[-1],
                True,
                "this quote could be plain text, or open a cell that takes in the next rows; "
                "give --no-quotes or --quotes",
            )

    def _check_short_rows(
        self, chunk: Loaded, rows: kernels.Rows, is_short: NDArray[np.bool_]
    ) -> None:
        """Refuse what may be one row, cut in two at a line break that a backslash hides."""
        count, data = len(is_short), chunk.data
        last = rows.starts[:count] + rows.table[SIZE : FIELDS * count : FIELDS] - 2
        last -= data[last] == _RETURN
        last -= (data[last] == _QUOTE) & (not self.escapes)
        doubtful = (
            (data[last] == _BACKSLASH) & (last >= 0) & (is_short | np.append(is_short[1:], False))
        )
        if doubtful.any():
            raise chunk.error(int(last[doubtful.argmax()]), self._backslash_doubt)

    def _check_spaced_quotes(self, chunk: Loaded, starts: Offsets) -> None:
        """Refuse what may be one row, cut in two within quotes that have a space before them."""
        first, spaced = int(starts[0]), self.dialect._replace(spaces=True)
        for found in self._spaced_quote.finditer(chunk.data[first : starts[-1]].data):
            after = starts.searchsorted(first + found.start(), "right")
            start, end = starts[after - 1 : after + 1].tolist()
            if kernels.follow_quotes(chunk.data[start:], end - start, spaced, 0)[2]:
                raise unclosed_quote(*chunk.locate(first + found.end() - 1))

    @property
    def _spaced_quote(self) -> re.Pattern[bytes]:
        return re.compile(b"(?!)" if self.delimiter == b" " else re.escape(self.delimiter) + b' +"')

    @property
    def _backslash_doubt(self) -> str:
        """What to say of a backslash outside quotes, if no option has settled what it does."""
        if self.guessed:
            return _WHICH_ESCAPE
        return _WHERE_ESCAPE if self.escapes and self.quotes is None else ""

    def _too_wide(self, width: int, text: bytes, is_first: bool) -> str:
        name = DELIMITERS.get(self.delimiter, repr(self.delimiter.decode("latin-1")))
        problem = (
            f"this row has more cells than the table's {width}; put a value that holds a "
            f"{name} in quotes, or give another --delimiter"
        )
        row = text.rstrip().rpartition(b"\n")[2]
        if self._backslash_doubt and b"\\" + self.delimiter in row:
            return (
                f"{problem}; if a backslash escapes a {name}, give --no-quotes --escape backslash"
            )
        if is_first and row.count(self.delimiter) == width:
            return f"{problem}; if each row starts with its name, start the header with a {name}"
        return problem

    def _texts(self, cells: Cells, count: int, size: int, scratch: Scratch) -> Cells:
        """What the cells say, without their quotes and as UTF-8."""
        text = scratch.take("unquoted", size, np.uint8)
        begins = scratch.take("unquoted begins", count, np.int64)
        ends = scratch.take("unquoted ends", count, np.int64)
        begins[:count], ends[:count] = cells.begins[:count], cells.ends[:count]
        kernels.unquote(cells.data, begins, ends, count, self.dialect, text)
        if not (self.encoding and count) or (raw := text[: ends[count - 1]].tobytes()).isascii():
            return Cells(text, begins, ends)
        edges = np.append(0, letter_sizes(self.encoding)[text[: len(raw)]].cumsum())
        text = Loaded.of(as_utf8(raw, self.encoding)).data
        return Cells(text, edges[begins[:count]], edges[ends[:count]])


def as_utf8(text: bytes, encoding: str) -> bytes:
    return text.decode(encoding, "surrogateescape").encode(errors="surrogateescape")


@functools.cache
def letter_sizes(encoding: str) -> Offsets:
    """How long each byte of a one-byte encoding is in UTF-8."""
    return np.array([len(as_utf8(bytes([byte]), encoding)) for byte in range(256)])


def open_csv(options: SortOptions, inputs: Sequence[Input]) -> Opened:
    return _open(b",", options, inputs)


def open_tsv(options: SortOptions, inputs: Sequence[Input]) -> Opened:
    return _open(b"\t", options, inputs)


def _open(usual: bytes, options: SortOptions, inputs: Sequence[Input]) -> Opened:
    """`usual` is the delimiter to assume where the text does not show one."""
    name, head, bodies = _heads(usual, options, inputs)
    added = folder_columns(inputs, head.names) if head.names else []
    names = [*head.names, *(column.name for column in added)]
    keys = column_keys(options, names) if names else ()
    columns: Sequence[int] = range(len(keys))
    if options.by_specs:
        columns = [column_index(key.column, names, name) for key in keys]
    if not (options.header or options.no_header):
        refuse_second_header(keys, columns, head.below, name, head.number)
    if options.command == "uniq":
        keys = tuple(map(as_spelt, keys))
    elif options.unique:
        keys, columns = with_spellings(keys, columns)
    elif names and (grouping := tuple(map(as_spelt, grouping_keys(options, names)))):
        columns = [*(column_index(key.column, names, name) for key in grouping), *columns]
        keys = grouping + keys
    semicolon, encoding = head.delimiter == b";", options.encoding_as_read
    format = Csv(
        descending=False,
        unique=options.unique,
        group_keys=len(options.unique_by_specs),
        counted=options.count,
        keys=keys,
        column_formats=(ColumnFormat.default(semicolon),) * len(keys),
        semicolon=semicolon,
        delimiter=head.delimiter,
        ending=head.ending,
        columns=tuple(columns),
        width=len(names),
        quotes=options.quotes,
        added=len(added),
        escapes=head.escapes,
        guessed=options.backslash is None,
        spaces=head.spaces,
        rows_only=head.rows_only,
        names=(
            *(head.names if head.ends or head.number else [""] * len(head.names)),
            *names[len(head.names) :],
        ),
        encoding=None if encoding == "utf-8" else encoding,
    )
    top = head.top
    if (options.header or head.number) and top and not top.endswith(head.ending[-1:]):
        top += head.ending
    if added:
        rows = zip(bodies, zip(*(column.values for column in added), strict=True), strict=True)
        bodies = [replace(each, added=_row(values, format, options)) for each, values in rows]
        more = head.delimiter + _row(names[-len(added) :], format, options)
        for end in reversed(head.ends):
            end = len(top[:end].rstrip(b"\r\n"))
            top = top[:end] + more + top[end:]
    if options.count:
        counted, mark = format.of_counts().names, BOM_UTF8 * top.startswith(BOM_UTF8)
        top = mark + (_row(counted, format, options) + head.ending if any(counted) else b"")
    return Opened(format, top, bodies)


def _heads(
    usual: bytes, options: SortOptions, inputs: Sequence[Input]
) -> tuple[str, CsvHeader, list[Input]]:
    """The name and the head of the first input that has one, and all inputs without theirs."""
    folders = [column.name for column in folder_columns(inputs)]
    first: tuple[str, CsvHeader] | None = None
    bodies = []
    for each in inputs:
        if first and first[1].number and _starts_alike(each, first[1]):
            head: CsvHeader | None = first[1]  # detecting takes milliseconds, and files can be many
        else:
            head = read_header(each, options, first[1].delimiter if first else usual, folders)
        bodies.append(replace(each, start=each.end if head is None else len(head.top)))
        if head and first:
            _require_alike(*first, each, head)
        elif head:
            first = each.name, head
    return *(first or ("", CsvHeader(b"", [], usual, b"\n"))), bodies


def _starts_alike(file: Input, head: CsvHeader) -> bool:
    return head.top.endswith(head.ending[-1:]) and file.read(0, len(head.top)) == head.top


def _require_alike(first: str, first_head: CsvHeader, file: Input, head: CsvHeader) -> None:
    if head.names != first_head.names:
        problem = f"its columns are {head.names}, not {first_head.names}"
    elif head.rows_above and head.top != first_head.top:
        problem = "the lines above it look like rows, and would be lost; see --comment-prefix"
    elif head.delimiter != first_head.delimiter:
        problem = f"its delimiter is {head.delimiter!r}, not {first_head.delimiter!r}"
    elif head.ending[-1] != first_head.ending[-1]:
        problem = f"its lines end with {head.ending!r}, not {first_head.ending!r}"
    else:
        return
    if file.original and file.original.relative:
        problem += "; --include and --exclude choose among a folder's files"
    raise InputError(f"the header of {file.name} differs from that of {first}: {problem}")


def _row(values: Iterable[str | None], format: Csv, options: SortOptions) -> bytes:
    """The values as cells, written as the table's own are."""
    cells = []
    for value in values:
        cell = options.as_read(value or "")
        special = format.delimiter + b"\r\n" + b'"' * (format.quotes is not False)
        if any(byte in cell for byte in special):
            if format.quotes is False:
                raise InputError(f"the folder's value {value!r} cannot be a cell under --no-quotes")
            cell = cell.replace(b"\\", b"\\\\") if format.escapes else cell
            cell = b'"%s"' % cell.replace(b'"', b'\\"' if format.escapes else b'""')
        cells.append(cell)
    return format.delimiter.join(cells)
