import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from shuttle.dataframe.ordering import stable_order

TYPES = ["i1", "i8", "u1", "u8", "f4", "f8", "M8[ns]", "m8[s]"]


@pytest.mark.parametrize("dtype", TYPES)
@settings(derandomize=True, max_examples=40, deadline=None)
@given(data=st.data(), ascending=st.booleans())
def test_the_order_is_that_of_pandas(dtype, data, ascending):
    keys = pd.Series(data.draw(arrays(dtype, st.integers(1, 40))))
    keys = keys[np.isfinite(keys.to_numpy())].reset_index(drop=True)
    if len(keys):
        expected = keys.sort_values(ascending=ascending, kind="stable").index
        assert stable_order(keys, ascending).tolist() == expected.tolist()


def test_neighbours_stay_apart_in_the_widest_range():
    keys = pd.Series([2**62 + 1, -(2**63), 2**62, 2**63 - 1, 2**62 + 1])
    assert stable_order(keys).tolist() == [1, 2, 0, 4, 3]
    assert stable_order(pd.Series([0.0, -0.0, 0.0, -5e-324])).tolist() == [3, 0, 1, 2]


@pytest.mark.parametrize("keys", [[1.0, np.nan], ["b", "a"], pd.array([2, None]), []])
def test_other_keys_are_left_to_pandas(keys):
    assert stable_order(pd.Series(keys)) is None


@pytest.mark.parametrize("bits", [1, 11, 12, 30, 44, 45, 62])
def test_many_keys_of_any_width_keep_their_ties(bits):
    random = np.random.default_rng(bits)
    keys = random.choice(random.integers(0, 1 << bits, 5000), 20_000) - 7
    assert (stable_order(keys) == np.argsort(keys, kind="stable")).all()
