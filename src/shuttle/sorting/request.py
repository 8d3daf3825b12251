"""One sort, with its inputs found and its format settled."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from shuttle.errors import UsageError
from shuttle.sorting.formats.base import Format
from shuttle.sorting.formats.choose import build_format, format_name
from shuttle.sorting.inputs import Input, open_inputs
from shuttle.sorting.options import SortOptions
from shuttle.sorting.output import Output
from shuttle.storage import Location


@dataclass(frozen=True)
class Request:
    options: SortOptions
    inputs: Sequence[Input]
    output: Output
    format: Format
    format_name: str
    header: bytes

    @property
    def size(self) -> int:
        """Bytes of records, headers apart."""
        return sum(each.size for each in self.inputs)


def open_request(
    names: Sequence[str], output: str | None, options: SortOptions, stack: ExitStack
) -> Request:
    """Check all that can be checked before any work. Piped input lasts as long as `stack`."""
    if options.check and output is not None:
        raise UsageError("options '-co' are incompatible")
    if options.check and len(names) > 1:
        raise UsageError(f"extra operand {names[1]!r} not allowed with -c")
    build_format(format_name(options, ()), options)
    location = None if output is None else Location.parse(output, options.storage_options)
    target = Output(None, True) if options.check else Output.at(location)
    inputs = open_inputs(names, options.storage_options, options.store, stack)
    if location and any(_same_file(location, each.source.location) for each in inputs):
        target = Output(location, target.is_stream, replaces_input=True)
    name = format_name(options, inputs)
    format = build_format(name, options)
    header, inputs = format.take_header(inputs)
    return Request(options, inputs, target, format, name, header)


def _same_file(one: Location, other: Location) -> bool:
    local = one.is_local and other.is_local
    return local and os.path.exists(one.path) and os.path.samefile(one.path, other.path)
