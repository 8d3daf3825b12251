"""Joins that adapt to their data: oversized partitions, rows with no partner, integer keys."""

import random
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from shuttle.dataframe import exchange, join_exchange
from shuttle.dataframe.pairing import join_on_integers
from tests.dataframe.keys import SHUTTLE, parts_of, same_rows
from tests.dataframe.test_random_keys import SEEDS, merged_by_pandas, random_merge
from tests.support.frames import by_row, from_parts

pytestmark = [pytest.mark.usefixtures("client"), pytest.mark.filterwarnings("ignore")]
HOWS = ["inner", "left", "right", "outer", "leftsemi"]


@pytest.fixture(autouse=True)
def small_shares(monkeypatch):
    monkeypatch.setattr(join_exchange, "SMALLEST_SHARE", 1)


def cut(table, count):
    edges = np.linspace(0, len(table), count + 1).astype(int)
    return from_parts([table.iloc[start:end] for start, end in pairwise(edges)])


def skewed_and_even(heavy=(7,)):
    """Each has keys that the other lacks, also in the partition of a heavy key."""
    keys = np.random.default_rng(0).integers(0, 400, 3000)
    keys[np.arange(3000) % 5 < 3] = np.resize(heavy, 1800)
    skewed = pd.DataFrame({"key": keys, "row": range(3000)})
    return skewed, pd.DataFrame({"key": [*heavy, *range(200, 800)]}).assign(other=lambda t: t.index)


def by_pandas(left, right, how):
    if how == "leftsemi":
        return left[left.key.isin(right.key)]
    return left.merge(right, on="key", how=how)


@pytest.mark.parametrize("how", HOWS)
@pytest.mark.parametrize("heavy_side", [0, 1])
def test_a_heavy_key_is_shared_and_the_rows_are_those_of_pandas(how, heavy_side):
    left, right = skewed_and_even()[:: 1 - 2 * heavy_side]
    parts = parts_of(cut(left, 8).merge(cut(right, 8), on="key", how=how, **SHUTTLE))
    found, expected = pd.concat(parts), by_pandas(left, right, how)
    pd.testing.assert_frame_equal(by_row(found), by_row(expected))
    assert max(map(len, parts)) < 2 * len(found) / 8
    assert found[found.key == 7].get("row", pd.Series()).is_monotonic_increasing


@pytest.mark.parametrize("how", HOWS)
def test_both_sides_may_have_several_heavy_keys(how):
    left = skewed_and_even(heavy=(7, 8, 500))[0]
    right = skewed_and_even(heavy=(7, 9))[0][::7].rename(columns={"row": "other"})
    parts = parts_of(cut(left, 6).merge(cut(right, 4), on="key", how=how, npartitions=9, **SHUTTLE))
    assert sum(7 in part.key.array for part in parts) > 1
    pd.testing.assert_frame_equal(by_row(pd.concat(parts)), by_row(by_pandas(left, right, how)))


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_a_heavy_key_may_be_of_any_type(seed):
    dice = random.Random(seed)
    while True:
        tables, options, rows = random_merge(dice)
        side = dice.randrange(2)
        table = tables[side]
        picks = [dice.randrange(len(table)) if dice.random() < 0.2 else 0 for _ in range(600)]
        tables[side] = table.take(picks)
        tables[side][rows[side]] = range(600)
        try:
            expected = merged_by_pandas(*tables, options)
            break
        except (TypeError, ValueError, KeyError, NotImplementedError):  # pandas refuses these
            continue
    merged = cut(tables[0], 4).merge(cut(tables[1], 4), **options, **SHUTTLE)
    assert same_rows(parts_of(merged), expected, rows)


@pytest.mark.parametrize("heavy_side", [0, 1])
def test_rows_with_no_partner_keep_pandas_index_and_repeated_labels(heavy_side):
    skewed, even = skewed_and_even()
    tables = [pd.concat([skewed, skewed.row], axis=1), even.set_index("key")][:: 1 - 2 * heavy_side]
    sides = ("left", "right")[:: 1 - 2 * heavy_side]
    options = {f"{sides[0]}_on": "key", f"{sides[1]}_index": True, "how": "outer"}
    found = pd.concat(parts_of(cut(tables[0], 3).merge(cut(tables[1], 3), **options, **SHUTTLE)))
    expected = pd.merge(*tables, **options)
    pd.testing.assert_frame_equal(
        *(
            t.reset_index().sort_values(["index", "key"], ignore_index=True)
            for t in (found, expected)
        )
    )


def test_the_columns_that_are_selected_do_not_change_the_partitions(monkeypatch):
    monkeypatch.setattr(join_exchange, "SMALLEST_SHARE", 1000)
    left, right = skewed_and_even()
    joined = cut(left.assign(a=0, b=0), 4).merge(cut(right, 4), on="key", **SHUTTLE)
    whole = parts_of(joined)
    assert sum(7 in part.key.array for part in whole) == 2
    assert [[*part] for part in parts_of(joined.row)] == [[*part.row] for part in whole]


def test_later_steps_on_the_same_key_do_not_count_on_the_joins_partitions():
    left, right = skewed_and_even()
    joined, expected = cut(left, 8).merge(cut(right, 8), on="key", **SHUTTLE), left.merge(right)
    sums = joined.groupby("key").row.sum(split_out=8, **SHUTTLE).compute()
    assert sums.sort_index().equals(expected.groupby("key").row.sum())
    sizes = joined.groupby("key").row.apply(len, meta=("row", "i8"), **SHUTTLE).compute()
    assert sizes.sort_index().equals(expected.groupby("key").row.size())
    firsts = joined.drop_duplicates("key", **SHUTTLE).compute()
    assert by_row(firsts).equals(by_row(expected.drop_duplicates("key")))
    for method in ("shuttle", "tasks"):
        again = joined.merge(cut(right, 8), on="key", shuffle_method=method).compute()
        assert by_row(again).equals(by_row(expected.merge(right, on="key")))


def test_a_side_that_was_shuffled_by_the_key_keeps_each_key_in_one_partition():
    left, right = skewed_and_even()
    joined = cut(left, 8).shuffle("key", **SHUTTLE).merge(cut(right, 8), on="key", **SHUTTLE)
    assert [len(part[part.key == 7]) for part in parts_of(joined) if 7 in part.key.array] == [
        (left.key == 7).sum()
    ]


@pytest.fixture
def written(monkeypatch):
    """The values of the column `row` that maps have written."""
    found, write = set(), exchange.FrameWriter.write

    def note(self, rows, *rest):
        found.update(rows.get("row", ()))
        return write(self, rows, *rest)

    monkeypatch.setattr(exchange.FrameWriter, "write", note)
    return found


@pytest.mark.parametrize("kind", [int, str])
@pytest.mark.parametrize("how", HOWS)
def test_rows_with_no_partner_stay_behind_unless_they_are_wanted(how, kind, written):
    large = pd.DataFrame({"key": pd.Series(range(30_000)).astype(kind), "row": range(30_000)})
    small = pd.DataFrame({"key": pd.Series(range(29_000, 31_000, 10)).astype(kind), "other": 1})
    found = cut(large, 6).merge(cut(small, 3), on="key", how=how, **SHUTTLE).compute()
    pd.testing.assert_frame_equal(by_row(found), by_row(by_pandas(large, small, how)))
    assert len(written) == 30_000 if how in ("left", "outer") else 100 <= len(written) < 3000


def test_too_many_keys_for_a_filter_leave_no_row_behind(monkeypatch, written):
    monkeypatch.setattr(join_exchange, "MOST_MARKS", 90)
    large = pd.DataFrame({"key": range(1000), "row": range(1000)})
    small = from_parts([large[["key"]][start:end] for start, end in [(0, 5), (5, 50), (50, 55)]])
    found = cut(large, 6).merge(small, on="key", **SHUTTLE).compute()
    assert (sorted(found.row), len(written)) == (list(range(55)), 1000)


@pytest.mark.parametrize("seed", range(40))
def test_our_own_join_gives_what_pandas_gives(seed):
    dice, numbers = random.Random(seed), np.random.default_rng(seed)
    kinds = dice.choices(["i1", "i8", "u8", "M8[s]"], k=dice.choice([1, 1, 2]))
    span, offset = dice.choice([3, 40, 100]), dice.choice([0, -(2**63), 2**63 - 200])

    def table(names):
        rows = dice.choice([1, 20, 200])
        keys = ((numbers.integers(0, span, rows) + offset).astype(kind) for kind in kinds)
        others = {"text": pd.array([*map(str, range(rows))], "string")}
        columns = dict(zip(names, keys, strict=True)) | others | {f"flag {names}": True}
        return pd.DataFrame(columns, index=numbers.permutation(rows))

    keys = ["a", "b"][: len(kinds)], dice.choice([["a", "b"], ["c", "b"], ["b", "a"]])[: len(kinds)]
    left, right = map(table, keys)
    options = {"how": dice.choice(["inner", "left"]), "suffixes": ("", "_2"), "indicator": False}
    expected = left.assign(n=range(len(left))).merge(
        right, left_on=keys[0], right_on=keys[1], **options
    )
    expected = expected.sort_values("n", kind="stable", ignore_index=True).drop(columns="n")
    pd.testing.assert_frame_equal(join_on_integers(left, right, options, keys), expected)


@pytest.mark.parametrize("how", ["inner", "left"])
@pytest.mark.parametrize(("on", "rights"), [(["a"], None), (["a"], 900), (["a", "b"], 30_000)])
def test_our_own_join_of_many_rows_gives_what_pandas_gives(how, on, rights):
    draw = np.random.default_rng(0).integers
    left = pd.DataFrame({"a": draw(-400, 400, 12_000), "b": draw(0, 40, 12_000, "u1"), "x": "x"})
    keys = np.arange(-400, 400) if rights is None else draw(-300, 500, rights)
    right = pd.DataFrame({"a": keys, "b": draw(0, 40, len(keys), "u1"), "y": range(len(keys))})
    options = {"how": how, "indicator": False, "suffixes": ("_x", "_y")}
    before, joined = left.copy(), join_on_integers(left, right, options, (on, on))
    expected = left.merge(right, how="left", on=on)  # which always keeps the left's order
    if how == "inner":
        expected = expected.dropna().astype(left.merge(right, on=on).dtypes).reset_index(drop=True)
    pd.testing.assert_frame_equal(joined, expected)
    pd.testing.assert_frame_equal(left, before)
