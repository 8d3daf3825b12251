"""Reading the top of a delimited file: its delimiter, any title, and its header."""

import codecs
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from shuttle.errors import InputError, UsageError
from shuttle.sizes import KIB, MIB
from shuttle.sorting.cells.spec import parse_key
from shuttle.sorting.formats.columns import matching
from shuttle.sorting.inputs import Input
from shuttle.sorting.options import OrderOptions

DELIMITERS = {b",": "comma", b";": "semicolon", b"\t": "tab", b"|": "pipe"}

_ROWS = 100  # a header is looked for in this many rows
_MOST_BYTES = 16 * MIB
_SEP_LINE = re.compile(rb'"?sep=(.)"?[\r\n]', re.IGNORECASE)  # Excel's way to name the delimiter
_VALUE = re.compile(r"\W{0,3}\d[\d\W]*(?:[eET][\d\W]+Z?)?")  # a number, a date or a time


class Row(NamedTuple):
    cells: list[str]
    end: int

    @property
    def filled(self) -> int:
        """The cells up to the last that says something: spreadsheets pad a title with more."""
        return max((i + 1 for i, cell in enumerate(self.cells) if cell.strip()), default=0)


@dataclass(frozen=True)
class Head:
    """`top` is all before the first row of data. With no header, `names` are column numbers."""

    top: bytes
    names: list[str]
    delimiter: bytes
    ending: bytes


def read_head(file: Input, options: OrderOptions, usual: bytes) -> Head | None:
    """`usual` is the delimiter that the format's name suggests. None if there are no rows."""
    size = 64 * KIB
    while True:
        top = _Top(file, bytes(file.source.read(0, size)), options)
        lines = top.text.count(top.ending[-1:], top.start)
        if size >= min(file.source.size, _MOST_BYTES) or lines > 2 * _ROWS + options.header:
            return top.head(usual)
        size *= 4


def refuse_wide_text(file: Input, start: bytes) -> None:
    wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
    if wide or re.match(rb"(?:[^\0]\0){4}|(?:\0[^\0]){4}", start):
        raise InputError(
            f"{file.name} is UTF-16 or UTF-32, which shuttle does not sort; save it as UTF-8, "
            "or convert it with: iconv -f UTF-16 -t UTF-8"
        )


@dataclass(frozen=True)
class _Top:
    file: Input
    text: bytes
    options: OrderOptions

    @cached_property
    def ending(self) -> bytes:
        """The line ending of the first line that has one outside quotes."""
        found = re.match(rb'(?:"[^"]*+"(?=[,;\t|\r\n"])|[^\r\n])*+(\r*\n|\r)', self.text)
        return found[1][-2:] if found else b"\n"

    @cached_property
    def start(self) -> int:
        """Where rows begin: after a byte order mark, a `sep=` line and any marked lines."""
        return self.marked[-1]

    @cached_property
    def marked(self) -> list[int]:
        """Where each line that `--header-prefix` marks starts, and then the first other line."""
        starts = [len(self.text) - len(self.text.removeprefix(codecs.BOM_UTF8))]
        prefix = self.options.prefix
        while _SEP_LINE.match(self.text, starts[-1]) or (
            prefix and self.text.startswith(prefix, starts[-1])
        ):
            starts.append(self.text.find(self.ending[-1:], starts[-1]) + 1 or len(self.text))
        return starts

    def head(self, usual: bytes) -> Head | None:
        refuse_wide_text(self.file, self.text)
        delimiter = self.options.delimiter_byte or self._delimiter(usual)
        rows = self._table(delimiter)
        if not rows and not self.options.header:
            return None
        if self.options.no_header:
            names = [str(i + 1) for i in range(max(len(row.cells) for row in rows))]
            return Head(self.text[: self.start], names, delimiter, self.ending)
        header = self._header(rows, delimiter)
        if header is None:
            return None
        return Head(self.text[: header.end], header.cells, delimiter, self.ending)

    def _rows(self, delimiter: bytes, position: int) -> Iterator[Row]:
        stop = re.escape(delimiter + self.ending[-1:])
        cell = re.compile(rb'(?:"((?:[^"]|"")*+)")?([^%s]*+)([%s]|\Z)' % (stop, stop))
        cells: list[str] = []
        whole = len(self.text) == self.file.source.size
        while (cells or position < len(self.text)) and (found := cell.match(self.text, position)):
            quoted, plain, separator = found.groups(b"")
            if not separator and not whole:
                return
            text = quoted.replace(b'""', b'"') + (
                plain if separator == delimiter else plain.rstrip(b"\r")
            )
            cells.append(text.decode(self.options.encoding or "utf-8", "replace"))
            position = found.end()
            if separator != delimiter:
                yield Row(cells, position)
                cells = []

    def _table(self, delimiter: bytes) -> list[Row]:
        """The first rows that say something."""
        filled = (row for row in self._rows(delimiter, self.start) if row.filled)
        return [row for _, row in zip(range(_ROWS), filled, strict=False)]

    def _delimiter(self, usual: bytes) -> bytes:
        """The one that cuts the most rows into the same number of cells."""
        if named := _SEP_LINE.match(self.text, self.marked[0]):
            return named[1]
        scores: dict[bytes, float] = {}
        for delimiter in DELIMITERS:
            rows = self._table(delimiter)
            widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
            named_here = self._named_row(rows)
            if named_here and len(named_here.cells) > 1:
                scores[delimiter] = _ROWS + widths[len(named_here.cells)]
            elif widths and 2 * widths.total() >= len(rows):
                scores[delimiter] = max(widths.values()) / len(rows)
        best = [each for each, score in scores.items() if score == max(scores.values())]
        if not best or (usual == b"\t" and usual in best):
            return usual
        if len(best) > 1:
            choices = " or by ".join(DELIMITERS[each] for each in best)
            raise UsageError(f"{self.file.name} could be separated by {choices}; give --delimiter")
        return best[0]

    def _named_row(self, rows: Sequence[Row]) -> Row | None:
        """The row that has the most of the names in `--by`: of equals, the first with several."""

        def score(row: Row) -> tuple[int, bool]:
            names = (_column_of(spec, row.cells) for spec in self.options.by_specs)
            named = (name for name in names if not name.strip().isdecimal())
            return sum(bool(matching(name, row.cells)) for name in named), row.filled > 1

        best = max(rows, key=score, default=None)
        return best if best and score(best)[0] else None

    def _header(self, rows: Sequence[Row], delimiter: bytes) -> Row | None:
        if self.options.header:
            given = zip(range(self.options.header), self._rows(delimiter, self.start), strict=False)
            return next(reversed([row for _, row in given]), None)
        # As in VCF, the names may be on the last of the marked lines.
        last_marked = self._rows(delimiter, self.marked[-2]) if self.marked[1:] else iter(())
        if named := self._named_row(
            [*(row for _, row in zip([0], last_marked, strict=False)), *rows]
        ):
            return named
        widths = Counter(row.filled for row in rows)
        usual_width = max(widths, key=lambda width: (widths[width], width))
        place = next(i for i, row in enumerate(rows) if row.filled >= usual_width)
        header, body = rows[place], rows[place + 1 :]
        names = (_column_of(spec, header.cells) for spec in self.options.by_specs)
        if all(name.strip().isdecimal() for name in names) and not _is_header(header, body):
            line = self.text.count(self.ending[-1:], 0, header.end - 1) + 1
            raise UsageError(
                f"{self.file.name}: line {line} could be a header or data; give --header {line} to "
                "keep it on top, or --no-header to sort it, or name a column with --by"
            )
        return header


def _column_of(spec: str, cells: Sequence[str]) -> str:
    try:
        return parse_key(spec, cells).column
    except UsageError:
        return spec  # reported once the header is known, as it may be a name there


def _is_header(first: Row, body: Sequence[Row]) -> bool:
    """Whether it has no number or date, and has a word above a column that is full of them."""
    if any(_VALUE.fullmatch(cell.strip()) for cell in first.cells):
        return False
    for index, name in enumerate(first.cells):
        below = [cell for row in body if (cell := "".join(row.cells[index : index + 1]).strip())]
        is_missing_value = name.strip().casefold() in ("", "na", "n/a", "nan", "null", "none", "-")
        if below and not is_missing_value and all(_VALUE.fullmatch(cell) for cell in below):
            return True
    return not body
