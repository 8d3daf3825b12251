"""Every kind of column, cut into blocks and joined again, against pandas' own selection."""

import datetime
import decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from dask.dataframe.dask_expr._shuffle import AssignPartitioningIndex

from shuttle.dataframe import blocks, buffers, placement
from shuttle.dataframe.columns import Pickled, codec_for

WORDS = ["", "a", None, "naïve", "x" * 70, "b\0c"]
STR = "str" if pd.__version__ >= "3" else "string[pyarrow_numpy]"
NUMBERS = [3, None, 0, 1, None, 127]
TIMES = pd.to_datetime(["2020-03-29 01:30", None, "1960-01-01 00:00"] * 2)


def arrow(values, kind):
    return pd.array(values, pd.ArrowDtype(kind))


FAST = {
    **{kind: np.arange(6).astype(kind) for kind in ("?", "i1", "u2", "f2", "f4", "u8")},
    **{kind: pd.array(NUMBERS, kind) for kind in ("Int8", "UInt64", "Float32")},
    "boolean": pd.array([True, None, False] * 2),
    "naive": TIMES.as_unit("s"),
    "zoned": TIMES.tz_localize("UTC").tz_convert("Europe/Berlin").as_unit("ms"),
    "period": TIMES.to_period("D"),
    "timedelta": TIMES - TIMES[0],
    "category": pd.Categorical(WORDS, ordered=True),
    "wide category": pd.Categorical(NUMBERS, range(300)),
    "str": pd.array(WORDS, STR),
    "string": pd.array(WORDS, "string[pyarrow]"),
    "null strings": pd.array([None] * 6, STR),
    "arrow string": arrow(WORDS, pa.string()),
    "arrow binary": arrow([b"\xff", None, b""] * 2, pa.binary()),
    "arrow int": arrow(NUMBERS, pa.int16()),
    "arrow bool": arrow([True, None, False] * 2, pa.bool_()),
    "arrow float": pd.arrays.ArrowExtensionArray(pa.array([1.5, None, np.nan] * 2)),
    "arrow time": arrow(NUMBERS, pa.timestamp("us", "Asia/Tokyo")),
    "arrow date": arrow([datetime.date(2020, 1, 1), None] * 3, pa.date32()),
}
ODD = {
    "objects": pd.Series([{"a": 1}, np.arange(3), 1, "1", None, (1, 2)], dtype=object),
    "object strings": pd.Series(WORDS, dtype=object),
    "python strings": pd.array(WORDS, "string[python]"),
    "complex": np.arange(6) * 1j,
    "interval": pd.arrays.IntervalArray.from_breaks(range(7)),
    "sparse": pd.arrays.SparseArray([0, 0, 1, 0, 2, 0]),
    "arrow list": arrow([[1], None, []] * 2, pa.list_(pa.int8())),
    "arrow decimal": arrow([decimal.Decimal("1.5"), None] * 3, pa.decimal128(5, 2)),
    "arrow null": arrow([None] * 6, pa.null()),
}


@pytest.mark.parametrize("index", [None, "u8", "naive", "str", "objects", ["u2", "category"]])
def test_many_rows_are_taken_as_pandas_takes_them(index):
    frame = pd.DataFrame(FAST | ODD)
    frame = frame.set_index(index) if index else frame.set_axis(pd.RangeIndex(20, 2, -3, name="n"))
    rows = np.random.default_rng(0).integers(0, len(frame), 9000)
    found, expected = buffers.take_rows(frame, rows), frame.take(rows)
    pd.testing.assert_frame_equal(found[-30:], expected[-30:])
    found = buffers.take_rows(frame, rows, keep_index=False)
    pd.testing.assert_frame_equal(found[-30:], expected.reset_index(drop=True)[-30:])


def assert_round_trip(frame, partitions=5):
    places = np.random.default_rng(0).integers(1, partitions, len(frame)).astype(np.int32)
    pieces = list(blocks.pack(frame, True, blocks.schema_id(b"odd"), places, partitions, b"odd"))
    schema = blocks.Schema(blocks.template_of(frame, True))
    assert not any(piece.rows[0] or piece.edges[1] for piece in pieces)
    for p in range(1, partitions):
        batches = [
            blocks.RowBlocks(x.data[: x.edges[-2]], x.edges[p : p + 1]) for x in pieces if x.rows[p]
        ]
        expected = frame.iloc[np.flatnonzero(places == p)]
        pd.testing.assert_frame_equal(schema.unpack(len(expected), batches), expected)
    return pieces


def repeated(values):
    """Chunked and offset, as real Arrow columns are."""
    return pd.concat([pd.Series(values)] * 9, ignore_index=True).iloc[3:]


@pytest.mark.parametrize("kind", FAST | ODD)
def test_a_column_keeps_its_values_and_type(kind):
    column = repeated((FAST | ODD)[kind])
    frame = pd.DataFrame({"x": column, "after": np.int8(1)})
    assert_round_trip(frame)
    array = column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array
    assert isinstance(codec_for(array), Pickled) == (kind in ODD)


@pytest.mark.parametrize("kind", ["u8", "zoned", "category", "str", "Int8", "object strings"])
def test_an_index_keeps_its_values_type_and_name(kind):
    column = repeated((FAST | ODD)[kind])
    index = pd.Index(column, column.dtype, name=("a", 1))
    assert_round_trip(pd.DataFrame({"x": range(len(index))}, index))


def test_levels_and_odd_labels_and_attributes_survive():
    frame = pd.DataFrame(np.arange(240).reshape(60, 4), columns=[0, "a", "a", (1, 2)])
    frame.index = pd.MultiIndex.from_product(
        [pd.CategoricalIndex(["u", "v"]), range(10), ["p", None, "q"]], names=["c", None, "s"]
    )
    frame.attrs["unit"] = "m"
    assert_round_trip(frame)
    assert_round_trip(frame.iloc[:, :0])


def test_a_large_frame_is_cut_into_pieces(monkeypatch):
    monkeypatch.setattr(blocks, "_LARGEST_PIECE", 300)
    frame = pd.DataFrame(
        {kind: repeated((FAST | ODD)[kind]) for kind in ("str", "Int8", "objects")}
    )
    assert len(assert_round_trip(frame)) > 3


def test_categories_in_another_order_are_another_schema():
    one, other = (pd.DataFrame({"c": pd.Categorical([], list(c))}) for c in ("ab", "ba"))
    assert blocks.Schema(one).is_like(blocks.Schema(one.copy()))
    assert not blocks.Schema(one).is_like(blocks.Schema(other))


@pytest.mark.parametrize("keys", [["i"], ["f"], ["b", "u", "f"], ["s"], ["n", "i"], ["t", "s"]])
def test_keys_hash_to_the_partitions_that_dask_chooses(keys):
    size = 40_000
    frame = pd.DataFrame(
        {
            "i": np.arange(size) * 700 + 2**62,
            "f": np.resize(np.array([0.0, -0.0, np.nan, -np.inf, 0.1], "f4"), size),
            "b": np.arange(size) % 3 == 0,
            "u": np.arange(size, dtype="u8") + np.uint64(2**63),
            "s": np.resize(["a", "b", None], size),
            "t": np.resize(np.array([1, 2, "NaT"], "M8[ms]"), size),
            "n": pd.array(np.resize(NUMBERS, size), "Int8"),
        }
    )
    plain = frame.assign(f=frame["f"] + 0)  # with pandas 2, Dask parts -0.0 from 0.0
    expected = AssignPartitioningIndex.operation(plain, keys, "p", 257, frame.iloc[:0], False)["p"]
    placed = placement.hash_keys(frame, keys, "p", 257, frame.dtypes[keys].tolist(), False)
    np.testing.assert_array_equal(placed["p"], expected)


@pytest.mark.parametrize("ascending", [True, False])
@pytest.mark.parametrize("bounds", [[], [2], [2, 7], [2, 3, 5, 9], [1, 2, 4, 6, 7, 8]])
@pytest.mark.parametrize("kind", ["i8", "f8", "M8[s]"])
def test_keys_fall_in_the_range_whose_bound_they_have_reached(kind, bounds, ascending):
    base = 2**62 if kind == "i8" else 0
    keys, edges = (pd.Series((np.array(v, int) + base).astype(kind)) for v in (range(10), bounds))
    reached = np.searchsorted(bounds, range(10), "right")
    np.testing.assert_array_equal(
        placement.search_keys(keys, edges.tolist(), ascending),
        reached if ascending else len(bounds) - reached,
    )
