"""Keys of users' own classes, which are equal although their texts and pickles differ."""

from dataclasses import dataclass, field
from uuid import UUID, SafeUUID

import dask
import dask.bag as db
import dask.dataframe as dd
import pandas as pd
import pytest

from shuttle.dataframe.custom_keys import stand_in

pytestmark = pytest.mark.usefixtures("client")


class Customer:
    def __init__(self, id, row):
        self.id, self.row = id, row

    def __eq__(self, other):
        return self.id == other.id

    def __hash__(self):
        return self.id


@dataclass(frozen=True)
class Product:
    id: int
    row: int = field(compare=False)


def uuid(id, row):
    return UUID(int=id, is_safe=SafeUUID.safe if row % 2 else SafeUUID.unknown)


@pytest.mark.parametrize("make", [Customer, Product, uuid])
def test_equal_keys_meet_in_a_bag_and_in_a_frame(make):
    keys = [make(row % 5, row) for row in range(20)]
    groups = db.from_sequence(keys, npartitions=4).groupby(lambda key: key, shuffle="shuttle")
    assert [len(members) for _, members in groups.compute()] == [4] * 5
    with dask.config.set({"dataframe.convert-string": False}):
        frame = dd.from_pandas(pd.DataFrame({"key": keys}), npartitions=4)
    shuffled = frame.shuffle("key", shuffle_method="shuttle")
    assert sum(shuffled.map_partitions(lambda part: len(set(part.key))).compute()) == 5


@pytest.mark.parametrize("make", [Product, uuid])
def test_keys_whose_equality_is_known_still_spread(make):
    assert len({stand_in(make(id, 0)) for id in range(5)}) == 5
