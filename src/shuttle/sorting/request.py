"""One sort, with its inputs found and its format settled."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from shuttle.errors import InputError, UsageError
from shuttle.sorting.formats.base import Format
from shuttle.sorting.formats.choose import check_options, format_name, open_format
from shuttle.sorting.inputs import Input, RecordError, open_inputs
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

    def with_line(self, error: RecordError) -> InputError:
        """`error`, placed by its line."""
        file = next(each for each in self.inputs if each.name == error.name)
        line = file.line_at(error.offset, self.format.framing.endings)
        return InputError(f"{error.name}, line {line}: {error.problem}")


def open_request(
    names: Sequence[str], output: str | None, options: SortOptions, stack: ExitStack
) -> Request:
    """Check all that can be checked before any work. Piped input lasts as long as `stack`."""
    if options.check and output is not None:
        raise UsageError("options '-co' are incompatible")
    if options.check and len(names) > 1:
        raise UsageError(f"extra operand {names[1]!r} not allowed with -c")
    check_options(options)
    location = None if output is None else Location.parse(output, options.storage_options)
    target = Output(None, True) if options.check else Output.at(location)
    inputs = open_inputs(names, options.storage_options, options.store, stack)
    if location and any(_same_file(location, each.source.location) for each in inputs):
        target = Output(location, target.is_stream, replaces_input=True)
    name = format_name(options, inputs)
    format, header, bodies = open_format(name, options, inputs)
    return Request(options, bodies, target, format, name, header)


def _same_file(one: Location, other: Location) -> bool:
    local = one.is_local and other.is_local
    return local and os.path.exists(one.path) and os.path.samefile(one.path, other.path)
