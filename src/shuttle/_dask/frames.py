"""The frames tier: hooks in Dask's planner, which has no public way to add a shuffle.

Each hook hands every other method straight to Dask's own code.
"""

import functools
import inspect
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from numbers import Number
from typing import Any

import dask
from dask.base import is_dask_collection

from shuttle._dask.tiers import FRAMES

Find = Callable[[str], Callable[..., Any]]


def _hook(owner: object, name: str, hook: object) -> None:
    FRAMES.apply(None, owner, name, hook)


def asks_for(method: str, given: object) -> bool:
    return bool((given or dask.config.get("dataframe.shuffle.method", None)) == method)


def route_bags(method: str, find: Find) -> None:
    from dask.bag import Bag

    original: Any = Bag.groupby
    signature = inspect.signature(original)

    @functools.wraps(original)
    def routed(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if given.get("method") is None and asks_for(method, given.get("shuffle")):
            return find("bags.groupby")(given["self"], given["grouper"], given.get("npartitions"))
        return original(*args, **kwargs)

    _hook(Bag, "groupby", routed)


def route_frames(method: str, find: Find) -> None:
    """Plan the steps that ask for `method` with the functions that `find` gives for these names.

    Such a function may give `NotImplemented` to leave a case to Dask.
    """
    from dask.dataframe.dask_expr._merge import Merge
    from dask.dataframe.dask_expr._shuffle import RearrangeByColumn, SetIndex, SortValues

    for owner, attribute, name in (
        (RearrangeByColumn, "_lower", "expressions.lower"),
        (Merge, "_lower", "joins.lower_merge"),
        (Merge, "_meta", "joins.meta_of_merge"),
        (Merge, "unique_partition_mapping_columns_from_shuffle", "joins.gathered_keys"),
        (SortValues, "_lower", "sorts.lower_sort"),
        (SortValues, "_divisions", "sorts.divisions_of_sort"),
        (SortValues, "_simplify_up", "sorts.shorten_sort"),
        (SortValues, "npartitions", "sorts.count_partitions"),
        (SetIndex, "_lower", "sorts.lower_index"),
        (SetIndex, "_divisions", "sorts.divisions_of_index"),
        (SetIndex, "_simplify_up", "sorts.shorten_index"),
        (SetIndex, "npartitions", "sorts.count_partitions"),
    ):
        _route(owner, attribute, method, functools.partial(_call, find, name))
    _correct_other_steps(method)
    _correct_divisions(method, functools.partial(_call, find, "expressions.lower_repartition"))
    _accept_any_labels(method)
    _unlock_properties()


def _call(find: Find, name: str, *args: Any) -> Any:
    return find(name)(*args)


def _uses(method: str, step: Any) -> bool:
    names = {"method", "shuffle_method"}.intersection(step._parameters)
    return any(asks_for(method, step.operand(name)) for name in names)


def _follows(method: str, plan: Any) -> bool:
    """Whether `method` has a part in `plan`, be that as it was asked for, lowered or persisted."""
    return any(
        _uses(method, step)
        or type(step).__module__.startswith("shuttle.")
        or ("name_prefix" in step._parameters and step.operand("name_prefix") == method)
        for step in plan.walk()
    )


def _route(
    owner: type,
    attribute: str,
    method: str,
    ours: Callable[..., Any],
    applies: Callable[[str, Any], bool] = _uses,
) -> None:
    """Have `ours` stand in for a method or property of `owner`, in steps that it `applies` to."""
    found = inspect.getattr_static(owner, attribute)
    original = getattr(found, "func", None) or getattr(found, "fget", found)

    def routed(self: Any, *args: Any) -> Any:
        answer = ours(self, *args) if applies(method, self) else NotImplemented
        return original(self, *args) if answer is NotImplemented else answer

    replacement = routed if found is original else type(found)(routed)
    if isinstance(replacement, functools.cached_property):
        replacement.__set_name__(owner, attribute)
    _hook(owner, attribute, replacement)


def _correct_other_steps(method: str) -> None:
    from dask._expr import Expr
    from dask.dataframe.dask_expr._expr import optimize_blockwise_fusion
    from dask.dataframe.dask_expr._merge import BroadcastJoin, Merge
    from dask.dataframe.dask_expr._shuffle import RearrangeByColumn, ShuffleBase

    spellings = "_on_condition_already_partitioned", "_on_condition_alread_partitioned"
    check = next(name for name in spellings if hasattr(Merge, name))
    optimize, is_partitioned, lower = Expr.optimize, getattr(Merge, check), Merge._lower

    @functools.wraps(optimize)
    def fusing(self: Any, *args: Any, **kwargs: Any) -> Any:
        """`persist` fuses blockwise steps, but `compute` does not; our graphs count on it."""
        plan = optimize(self, *args, **kwargs)
        ours = any(hasattr(type(step), "asks_for_fusion") for step in plan.walk())
        return optimize_blockwise_fusion(plan) if ours else plan

    @functools.wraps(is_partitioned)  # or the probe would no longer know it
    def is_partitioned_by_dask(self: Any, side: Any, on: Any) -> bool:
        """Some keys hash differently here, so another method's join must shuffle them again."""
        return is_partitioned(self, side, on) and not _follows(method, side)

    def lower_merge(self: Any) -> Any:
        """Dask leaves the small side of another method's broadcast to the config, and so to us."""
        step = lower(self)
        if type(step) is BroadcastJoin and asks_for(method, None):
            for side in (step.left, step.right):
                if type(side) is RearrangeByColumn and side.method is None:
                    own = side.substitute_parameters({"method": self.shuffle_method})
                    step = step.substitute(side, own)
        return step

    def meta(self: Any) -> Any:
        """Dask drops an ignored index only for a method that it knows."""
        return self.frame._meta.reset_index(drop=True) if self.ignore_index else NotImplemented

    _hook(Expr, "optimize", fusing)
    _hook(Merge, check, is_partitioned_by_dask)
    _hook(Merge, "_lower", lower_merge)
    _route(ShuffleBase, "_meta", method, meta)


def _correct_divisions(method: str, lower_cut: Callable[[Any], Any]) -> None:
    """Correct the steps that go by divisions, where they follow `method`."""
    from dask.dataframe.dask_expr._collection import FrameBase
    from dask.dataframe.dask_expr._indexing import LocSlice, LocUnknown
    from dask.dataframe.dask_expr._repartition import RepartitionDivisions

    postpersist: Any = FrameBase.__dask_postpersist__

    def naming(self: Any) -> Any:
        rebuild, (meta, divisions, prefix) = postpersist(self)
        ours = divisions[0] is not None and _follows(method, self.expr)
        return rebuild, (meta, divisions, method if ours else prefix)

    def lost_divisions(method: str, loc: Any) -> bool:
        """Dask moves a filter ahead of `set_index`, and it may leave no key."""
        return not loc.frame.known_divisions and _follows(method, loc)

    _hook(FrameBase, "__dask_postpersist__", naming)
    _route(RepartitionDivisions, "_lower", method, lower_cut, _follows)
    _route(LocSlice, "_lower", method, lambda loc: LocUnknown(*loc.operands), lost_divisions)
    _route(LocSlice, "_divisions", method, lambda loc: loc.frame.divisions, lost_divisions)


def _accept_any_labels(method: str) -> None:
    """Dask sorts only by labels that are strings, and takes a merge `on=0` for one on nothing."""
    import dask.dataframe as dd
    from dask.dataframe.dask_expr import _collection

    sort_values, merge = dd.DataFrame.sort_values, _collection.merge

    @functools.wraps(sort_values)
    def sorting(self: Any, by: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(sort_values).bind(self, by, *args, **kwargs).arguments
        labels = by if isinstance(by, list) else [by]
        if not asks_for(method, given.get("shuffle_method")) or not all(
            is_label(self, key) for key in labels
        ):
            return sort_values(self, by, *args, **kwargs)
        step = sort_values(self, list(map(str, labels)), *args, **kwargs).expr
        return _collection.new_collection(step.substitute_parameters({"by": labels}))

    def is_label(frame: Any, key: Any) -> bool:
        if is_dask_collection(key) or not isinstance(key, Hashable):
            return False
        return key in frame.columns or key in frame._meta.index.names

    @functools.wraps(merge)
    def merging(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(merge, follow_wrapped=False).bind(*args, **kwargs).arguments
        if asks_for(method, given.get("shuffle_method")):
            for name in ("on", "left_on", "right_on"):
                if isinstance(key := given.get(name), Number | str) and not key:
                    given[name] = [key]
                    for side in ("left", "right"):
                        if not is_dask_collection(given[side]):
                            given[side] = dd.from_pandas(given[side], npartitions=1)
        return merge(**given)

    _hook(dd.DataFrame, "sort_values", sorting)
    for module in (dd, _collection):
        _hook(module, "merge", merging)


def _unlock_properties() -> None:
    """Do as Python does from 3.12, where a `cached_property` has no lock.

    Dask computes the ranges of a sort while it holds such locks, each of which serves all steps.
    A scheduler in the same process would wait for one for ever, to plan that very computation.
    """
    from dask._expr import Expr

    classes = [Expr]
    for each in classes:
        classes += each.__subclasses__()
        for value in vars(each).values():
            if isinstance(value, functools.cached_property) and hasattr(value, "lock"):
                _hook(value, "lock", nullcontext())
