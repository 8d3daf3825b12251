"""`shuttle.sort` and its siblings: from keywords to a request, its run and its report."""

import dataclasses
import functools
import io
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from inspect import Parameter, signature
from typing import Any, ParamSpec, Protocol, TypeAlias, TypeGuard, cast

import numpy as np

from shuttle.buffers import free_idle
from shuttle.errors import InputError, UsageError
from shuttle.session.background import job_call
from shuttle.session.conclusion import CommandScope
from shuttle.session.options import JobOptions
from shuttle.settings.all import check_config
from shuttle.settings.base import unknown_name
from shuttle.sorting.options import (
    CommonOptions,
    ShufKeywords,
    SortKeywords,
    SortOptions,
    UniqKeywords,
    keyword_group,
)
from shuttle.sorting.report import SortReport
from shuttle.sorting.request import open_request
from shuttle.sorting.run import run_request

Path: TypeAlias = str | os.PathLike[str]
Inputs: TypeAlias = Path | Iterable[Path]
P = ParamSpec("P")


class RecordCommand(Protocol[P]):
    """A function such as `shuttle.sort`, whose keywords are `P`."""

    def __call__(
        self, inputs: Inputs, output: Path | None = None, *_: P.args, **options: P.kwargs
    ) -> SortReport: ...


def _takes(keywords: Callable[P, Any]) -> Callable[[Callable[..., SortReport]], RecordCommand[P]]:
    """Make a dataclass's fields a function's keywords, for type checkers, `help` and errors."""
    known = {
        each.name: Parameter(
            each.name, Parameter.KEYWORD_ONLY, default=each.default, annotation=each.type
        )
        for each in dataclasses.fields(cast(Any, keywords))
    }

    def decorate(function: Callable[..., SortReport]) -> RecordCommand[P]:
        @functools.wraps(function)
        def call(inputs: Inputs, output: Path | None = None, **options: Any) -> SortReport:
            for name in options.keys() - known.keys():
                raise unknown_name("", name, set(known))
            return function(inputs, output, **options)

        own = signature(function)
        *named, _ = own.parameters.values()
        parameters = [*named, *known.values()]
        call.__signature__ = own.replace(parameters=parameters)  # type: ignore[attr-defined]
        return cast(RecordCommand[P], call)

    return decorate


@keyword_group
class _SortCall(JobOptions, SortKeywords):
    """The keywords of `sort`."""


@job_call
@_takes(_SortCall)
def sort(inputs: Inputs, output: Path | None = None, **options: Any) -> SortReport:
    """Sort the records of `inputs` into `output`, which appears whole or not at all.

    `inputs` are files, folders, globs or URLs, and `"-"` is standard input. With no `output`, the
    records go to standard output. `options` are the long flags of `shuttle sort`, with underscores:

        shuttle.sort("sales.txt", "out.txt", field_separator=",", key=["2,2n"], unique=True)

    It runs on `client=`, on `scheduler=`, on the current Dask client, or else in this process.
    Raises a `ShuttleError`; with `check=True`, a `DisorderError` if the input is not sorted.
    """
    return _run_command("sort", inputs, output, options)


@keyword_group
class _ShufCall(JobOptions, ShufKeywords):
    """The keywords of `shuf`."""


@job_call
@_takes(_ShufCall)
def shuf(inputs: Inputs, output: Path | None = None, **options: Any) -> SortReport:
    """Write the records of `inputs` in a random order. All else is as for `sort`.

        shuttle.shuf("corpus/", "shuffled/", seed=7, shards=64)

    The order depends only on `seed` and the number of records. The report has the seed.
    """
    drills = ("task_fail_probability", "node_fail_probability")
    has_drill = any(options.get(name) is not None for name in drills)
    seed = options.get("seed")
    seeds = {"shuffle_seed": seed, "seed": seed if has_drill else None}
    return _run_command("shuf", inputs, output, options | seeds)


@keyword_group
class _UniqCall(JobOptions, UniqKeywords):
    """The keywords of `uniq`."""


@job_call
@_takes(_UniqCall)
def uniq(inputs: Inputs, output: Path | None = None, **options: Any) -> SortReport:
    """Drop each record that repeats an earlier one, or its keys. All else is as for `sort`.

        shuttle.uniq("visits.csv", "top.csv", by="url", count=True, top=10)

    The rest stay in their order. With `count=True` it writes keys and counts, commonest first.
    """
    return _run_command("uniq", inputs, output, options | {"unique": True})


@keyword_group
class _CompactCall(JobOptions, CommonOptions):
    """The keywords of `compact`."""


@job_call
@_takes(_CompactCall)
def compact(inputs: Inputs, output: Path | None = None, **options: Any) -> SortReport:
    """Rewrite the records of `inputs` in another format, size or layout, in the order they have.

    `inputs` and `output` are as for `sort`, and `options` are the flags of `shuttle compact`:

        shuttle.compact("drops/", "table/", to="parquet", partition_by="day", overwrite=True)
    """
    return _run_command("compact", inputs, output, options)


def _run_command(
    command: str, inputs: Inputs, output: Path | None, keywords: dict[str, Any]
) -> SortReport:
    started = time.perf_counter()
    check_config()
    given = {name: _plain(value) for name, value in keywords.items() if value is not None}
    of_job = given.keys() & {field.name for field in dataclasses.fields(JobOptions)}
    options = SortOptions(command=command, **{name: given[name] for name in given.keys() - of_job})
    job = JobOptions(**{name: given[name] for name in of_job})
    if options.check or options.merge:
        job.check_none_given("-c" if options.check else "-m")
    paths = list(inputs) if _is_collection(inputs) else [inputs]
    if options.files0_from is not None:
        if paths:
            raise UsageError(f"extra operand {_name(paths[0])!r} not allowed with --files0-from")
        paths = list(_names_in(_name(options.files0_from)))
    if not paths:
        raise UsageError('no inputs were given; "-" is standard input')
    with CommandScope() as scope:
        with ExitStack() as stack:
            stack.callback(free_idle)
            names = [_name(path) for path in paths]
            request = open_request(names, None if output is None else _name(output), options, stack)
            report = run_request(request, job, scope)
        report = dataclasses.replace(report, seconds=time.perf_counter() - started)
        scope.conclude(report, report.input_bytes)
    return report


def _names_in(path: str) -> Iterator[str]:
    """The names in the list of `--files0-from`, each of which ends with NUL."""
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            names = file.read().removesuffix(b"\0").split(b"\0")
    except OSError as error:
        raise InputError(f"cannot read --files0-from {path}: {error.strerror}") from None
    if names == [b""]:
        raise UsageError(f"no input from {path!r}")
    for number, name in enumerate(names, 1):
        if name in (b"", b"-"):
            problem = "'-' is not allowed as a name" if name else "invalid zero-length file name"
            raise UsageError(f"{path}:{number}: {problem}")
        yield os.fsdecode(name)


def _is_collection(value: object) -> TypeGuard[Iterable[Any]]:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | io.IOBase)


def _plain(value: Any) -> Any:
    """A value that can be read twice, of Python's own types where it was of NumPy's."""
    if _is_collection(value):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


def _name(path: object) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise UsageError(f"inputs and the output are named by paths or URLs, not by {path!r}")
    return os.fsdecode(path)
