"""A key's type and a column's `Reading`, as the bits of one word for the kernels."""

from shuttle.sorting.cells.reading import Reading
from shuttle.sorting.cells.spec import CellType, ColumnKey

NUMBERS, DATES, TEXTS = 1, 2, 4
COMMA_IS_DECIMAL, POINT_IS_DECIMAL, POINT_GROUPS, ADDRESSES = 8, 16, 32, 64
DAY_FIRST, SHORT_DATES = 128, 256
# The cells come from JSON, and this cell is not a string.
JSON, LITERAL = 512, 1024

_CLASSES = {
    CellType.AUTOMATIC: NUMBERS | DATES | TEXTS,
    CellType.NUMBER: NUMBERS,
    CellType.DATE: DATES,
}


def rules_of(key: ColumnKey, reading: Reading, json: bool) -> int:
    return (
        _CLASSES[key.type]
        | COMMA_IS_DECIMAL * reading.comma_is_decimal
        | POINT_IS_DECIMAL * reading.point_is_decimal
        | POINT_GROUPS * reading.point_groups_are_numbers
        | ADDRESSES * reading.addresses_are_numbers
        | DAY_FIRST * reading.day_first
        | SHORT_DATES * reading.short_dates_are_dates
        | JSON * json
    )
