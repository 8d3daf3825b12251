import pickle

import pytest

from shuttle.errors import UsageError
from shuttle.sorting.cells.spec import CellType, ColumnKey, parse_key


@pytest.mark.parametrize(
    ("spec", "key"),
    [
        ("a", ColumnKey("a")),
        ("a:DESC:Number", ColumnKey("a", descending=True, type=CellType.NUMBER)),
        ("a:asc:nulls-last", ColumnKey("a")),
        ("a:nulls_first:nocase", ColumnKey("a", nulls_first=True, nocase=True)),
        ("a:number=comma", ColumnKey("a", type=CellType.NUMBER, decimal_mark=",")),
        ("a:decimal-point:month-first", ColumnKey("a", decimal_mark=".", day_first=False)),
        ("a:date=%H:%M:00:desc", ColumnKey("a", True, type=CellType.DATE, date_format="%H:%M:00")),
        ("a:date=%FT%T%:z", ColumnKey("a", type=CellType.DATE, date_format="%FT%T%:z")),
        ("dc:date", ColumnKey("dc:date")),
        ("dc:date:desc", ColumnKey("dc:date", descending=True)),
    ],
)
def test_keys_are_read_and_written_back(spec: str, key: ColumnKey) -> None:
    columns = ["a", "dc", "dc:date"]
    assert parse_key(spec, columns) == key
    assert parse_key(str(key), columns) == pickle.loads(pickle.dumps(key)) == key


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("a:dsc", "did you mean :desc"),
        ("a:numeric", "did you mean :number"),
        ("a:date=%H:%M:decs", "did you mean :desc"),
        ("a:zzz", "use :asc, :desc"),
        ("a:text:number", "both :text and :number"),
        ("a:date=%Q", "has '%Q'"),
        ("a:date=dd/mm/yyyy", "has no codes"),
        (":desc", "names no column"),
    ],
)
def test_a_wrong_key_is_explained(spec: str, message: str) -> None:
    with pytest.raises(UsageError, match=message):
        parse_key(spec)
