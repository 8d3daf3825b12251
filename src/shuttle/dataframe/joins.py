"""The plan of a `merge`: bring equal keys into one partition, and join each."""

# mypy: allow-subclassing-any

from functools import cached_property
from typing import Any

import pandas as pd
from dask.dataframe.dispatch import make_meta, meta_nonempty
from dask.task_spec import Task
from dask.typing import Key
from pandas.api.types import is_object_dtype

from shuttle._dask.expressions import (
    Blockwise,
    BlockwiseMerge,
    Expr,
    Filter,
    FromGraph,
    Merge,
    PlanStep,
    RearrangeByColumn,
    Repartition,
    asked_partitions,
    divisions_of,
    has_operand,
    large_side,
    meta_of,
    name_of,
    needs_no_shuffle,
    partition_of,
    shuffle_keys,
)
from shuttle._dask.frames import asks_for
from shuttle._dask.tiers import METHOD
from shuttle.dataframe import hashing, join_exchange
from shuttle.dataframe.expressions import (
    PLACES,
    Common,
    HashKeys,
    ShuttleBarrier,
    ShuttleMap,
    ShuttleRead,
    shuffled,
    titled,
)
from shuttle.dataframe.pairing import Keys, join, join_on_integers, merge_frames, replace_key
from shuttle.dataframe.placement import Level, key_columns, with_types
from shuttle.graphs.tasks import Operation

_KEPT_BY_A_FILTER = 0.2


def lower_merge(merge: Any) -> Any:
    left, right = merge.left, merge.right
    match _strategy(merge):
        case "divisions":
            divisions = sorted({*left.divisions, *right.divisions})
            divisions *= 2 if len(divisions) == 1 else 1
            left, right = (
                Repartition(s, new_divisions=divisions, force=True) for s in (left, right)
            )
        case "broadcast left":
            left, right = Repartition(left, new_partitions=1), large_side(merge, "right")
        case "broadcast right":
            left, right = large_side(merge, "left"), Repartition(right, new_partitions=1)
        case "hash":
            keys, likes, partitions = _keys(merge), _likes(merge), _partitions(merge)
            sides = list(zip((left, right), keys, strict=True))
            if not any(_is_hashed(*side, likes, partitions) for side in sides):
                return _shuffled_join(merge, keys, likes, partitions)
            left, right = (_hashed(*side, likes, partitions) for side in sides)
    return JoinPartitions(left, right, **merge.kwargs, shuffle_method=METHOD)


def _shuffled_join(merge: Any, keys: Keys, likes: list[Any], partitions: int) -> Any:
    """Both sides are shuffled, and each reducer reads what it joins."""
    sides, first = (merge.left, merge.right), _filtering_side(merge)
    barriers: dict[int | None, Any] = {}
    for side in (1, 0) if first else (0, 1):
        frame = sides[side]
        most_marks = join_exchange.MOST_MARKS // frame.npartitions if side == first else 0
        arguments = keys[side], likes, partitions, most_marks
        total = join_exchange.with_marks(partitions)
        maps = ShuttleMap(frame, join_exchange.write, arguments, total, barriers.get(first))
        barriers[side] = ShuttleBarrier(maps, Operation(titled("merge on", keys[side]), partitions))
    metas = meta_of(merge.left), meta_of(merge.right)
    task = join_exchange.FrameJoin(merge.kwargs, keys, metas, meta_of(merge), partitions)
    read = join_exchange.read
    return ShuttleRead(read, (task,), task.meta, partitions, set(), barriers[0], barriers[1])


def _filtering_side(merge: Any) -> int | None:
    """The side to shuffle first, so that the other's maps can leave out rows with no partner."""
    sides = merge.left, merge.right
    shares = [_share_kept(side, {}) for side in sides]
    sizes = [side.npartitions * share for side, share in zip(sides, shares, strict=True)]
    small = int(sizes[1] <= sizes[0])
    if shares[small] == 1 and 2 * sizes[small] > sizes[1 - small]:
        return None
    if join_exchange.keeps_unpaired(merge.how, 1 - small) or not _can_wait(sides[1 - small]):
        return None
    # What both sides are made from would stay in memory until the second had been shuffled.
    one, other = ({name_of(step): step for step in side.walk()} for side in sides)
    return None if any(one[name].npartitions > 1 for name in one.keys() & other.keys()) else small


def _share_kept(step: Any, of_merges: dict[str, float]) -> float:
    """A guess at the share of its rows that filters have left in each partition of `step`.

    `of_merges` has the guesses so far, as both sides of a merge may come from an earlier one.
    """
    share = 1.0
    while not isinstance(step, Merge):
        share *= _KEPT_BY_A_FILTER if isinstance(step, Filter) else 1
        if not (has_operand(step, "frame") and isinstance(step := step.frame, Expr)):
            return share
    if (name := name_of(step)) not in of_merges:
        left, right = (_share_kept(side, of_merges) for side in (step.left, step.right))
        of_merges[name] = {"left": left, "right": right, "outer": 1}.get(step.how, left * right)
    return share * of_merges[name]


def _can_wait(side: Any) -> bool:
    """Whether Dask would make each partition only in its map, or has them all already."""
    steps, seen = [side], set()
    for step in steps:
        if isinstance(step, FromGraph) or step.npartitions == 1 or name_of(step) in seen:
            continue
        seen.add(name_of(step))
        if type(step) is Merge and asks_for(METHOD, step.shuffle_method):
            steps += [] if _strategy(step) == "hash" else [max(step.dependencies(), key=_count)]
        elif isinstance(step, Blockwise):
            steps += step.dependencies()
        else:
            return False
    return True


def _count(side: Any) -> int:
    return int(side.npartitions)


def meta_of_merge(merge: Any) -> Any:
    sides = meta_of(merge.left), meta_of(merge.right)
    if (meta := join_on_integers(*sides, merge.kwargs, _keys(merge))) is not None:
        return meta
    left, right = (_one_row(meta_of(side)) for side in (merge.left, merge.right))
    # Dask makes up values for objects, which pandas would refuse to compare with other keys.
    for keys in zip(*_keys(merge), strict=True):
        for side in (0, 1):
            frames = left, right
            (own,), (other,) = (key_columns(frames[s], [keys[s]])[:1] for s in (side, 1 - side))
            values = other.dropna().astype(object).tolist()[:1]
            if is_object_dtype(own.dtype) and not is_object_dtype(other.dtype) and values:
                replace_key(frames[side], keys[side], pd.Index(values * len(own), object))
    options = merge.kwargs | ({"how": "inner"} if merge.how == "leftsemi" else {})
    return make_meta(merge_frames(left, right, options, _keys(merge)))


def _one_row(meta: Any) -> Any:
    """Dask's second row has nulls, which pandas cannot look up in an index of several levels."""
    row = meta_nonempty(meta).iloc[:1].copy()
    if row.index.nlevels > 1:
        row.index = row.index.remove_unused_levels()
    return row


def gathered_keys(merge: Any) -> set[Any]:
    """The groups of columns whose equal values are in one partition of the result.

    A join that shuffles has none, as it may share the rows of one key among partitions.
    """
    strategy, (left, right) = _strategy(merge), map(tuple, _keys(merge))
    if strategy == "as they are" or ("broadcast" in strategy and not asked_partitions(merge)):
        large = max(merge.left, merge.right, key=_count)
        found = large.unique_partition_mapping_columns_from_shuffle
        groups = {group if isinstance(group, tuple) else (group,) for group in found}
    else:
        return set()
    # After suffixes, a label that both sides have may stand for the other side's column.
    unclear = {*merge.left.columns} & {*merge.right.columns}
    unclear -= {one for one, other in zip(left, right, strict=True) if one == other}
    unclear |= {key for key in left + right if isinstance(key, Level)}
    return {group for group in groups if unclear.isdisjoint(group)}


def _strategy(merge: Any) -> str:
    if needs_no_shuffle(merge):
        return "as they are"
    if _can_align(merge):
        return "divisions"
    # Dask broadcasts joins only for methods that it knows.
    small = merge.substitute_parameters({"shuffle_method": "tasks"}).is_broadcast_join
    if small and (merge.how, merge.broadcast_side) != ("leftsemi", "left"):
        return f"broadcast {merge.broadcast_side}"
    return "hash"


def _partitions(merge: Any) -> int:
    return int(asked_partitions(merge) or max(merge.left.npartitions, merge.right.npartitions))


def _can_align(merge: Any) -> bool:
    """Whether both keys are indexes whose divisions can be compared and cut at."""
    sides = merge.left, merge.right
    if _keys(merge) != ([Level(0)], [Level(0)]) or not all(s.known_divisions for s in sides):
        return False
    one, other = (meta_of(side).index for side in sides)
    if one.nlevels + other.nlevels > 2 or any(pd.isna(d) for s in sides for d in s.divisions):
        return False
    kinds = {one.dtype.kind, other.dtype.kind}
    if isinstance(one.dtype, pd.CategoricalDtype) or isinstance(other.dtype, pd.CategoricalDtype):
        return bool(one.dtype == other.dtype and one.categories.is_monotonic_increasing)
    if all(isinstance(index, pd.DatetimeIndex) for index in (one, other)):
        return bool(one.tz == other.tz)
    texts = all(isinstance(index.dtype, pd.StringDtype) for index in (one, other))
    return bool(one.dtype == other.dtype or texts or kinds == {"i"})


def _keys(merge: Any) -> Keys:
    left, right = meta_of(merge.left), meta_of(merge.right)
    if merge.left_index and merge.right_index and left.index.nlevels + right.index.nlevels > 2:
        names = [name for name in left.index.names if name in right.index.names]
        if left.index.names != right.index.names:  # pandas joins on the levels that both have
            one, other = ([Level(s.index.names.index(n)) for n in names] for s in (left, right))
            return one, other
    return (
        _keys_of(left, merge.left_on, merge.left_index),
        _keys_of(right, merge.right_on, merge.right_index),
    )


def _keys_of(meta: Any, on: Any, by_index: bool) -> list[Any]:
    names = list(meta.index.names)
    if by_index:
        return [Level(position) for position in range(len(names))]
    return [
        Level(names.index(key)) if key not in meta.columns and key in names else key
        for key in (on if isinstance(on, list) else [on])
    ]


def _likes(merge: Any) -> list[Any]:
    left, right = map(key_columns, (meta_of(merge.left), meta_of(merge.right)), _keys(merge))
    return [hashing.shared_like(a.dtype, b.dtype) for a, b in zip(left, right, strict=True)]


def _hashed(side: Any, keys: list[Any], likes: list[Any], partitions: int) -> Any:
    if _is_hashed(side, keys, likes, partitions):
        return side
    placed = HashKeys(side, keys, PLACES, partitions, likes, False)
    return shuffled(placed, partitions, False, set(), titled("merge on", keys))


def _is_hashed(side: Any, keys: list[Any], likes: list[Any], partitions: int) -> bool:
    """Whether shuttle has put the rows of `side` where these keys would, and none has moved."""
    if side.npartitions != partitions:
        return False
    if tuple(keys) not in side.unique_partition_mapping_columns_from_shuffle:
        return False
    while isinstance(side, Blockwise) and has_operand(side, "frame"):
        side = side.frame
    if type(side) is not RearrangeByColumn or side.method != METHOD or side.index_shuffle:
        return False
    used = [column.dtype for column in key_columns(meta_of(side), shuffle_keys(side))]
    return len(used) == len(likes) and all(map(hashing.hash_alike, used, likes))


class JoinPartitions(PlanStep, BlockwiseMerge):
    """Joins each partition of one side to its partner."""

    @property
    def unique_partition_mapping_columns_from_shuffle(self) -> set[Any]:
        return set()

    def make_divisions(self) -> Any:
        # With `on`, pandas numbers the rows afresh, unless it names the index of both sides.
        if self.left_index or self.right_index or meta_of(self).index.name is not None:
            return divisions_of(self, BlockwiseMerge)
        return (None,) * (max(self.left.npartitions, self.right.npartitions) + 1)

    @cached_property
    def common_arguments(self) -> list[Task]:
        values = meta_of(self.left), meta_of(self.right), self.kwargs, _keys(self), meta_of(self)
        return [Common(value).argument for value in values]

    def make_task(self, name: Key, index: int) -> Task:
        left_meta, right_meta, *arguments = self.common_arguments
        left = Task(None, with_types, partition_of(self, self.left, index), left_meta)
        right = Task(None, with_types, partition_of(self, self.right, index), right_meta)
        return Task(name, join, left, right, *arguments)
