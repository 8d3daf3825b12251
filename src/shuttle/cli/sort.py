"""`shuttle sort`, and the flags that its sibling commands share with it.

Each flag has the name of a field in `sorting/options.py`, and is passed on as that keyword.
"""

from collections.abc import Callable, Sequence
from typing import Any

import click

from shuttle import __version__
from shuttle.cli.gnu_syntax import GnuSortCommand
from shuttle.cli.help import Subcommand, heading, subcommand
from shuttle.cli.job_options import PATH, Reporting, job_options
from shuttle.cli.main import DISORDER
from shuttle.errors import DisorderError
from shuttle.session.options import JobOptions
from shuttle.sorting.keys.spec import separator_byte

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def flag(*names: str, help: str) -> Decorator:
    return click.option(*names, is_flag=True, help=help)


def _one_output(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> str | None:
    if len(set(given)) > 1:
        raise click.UsageError("multiple output files specified")
    return given[0] if given else None


def one_separator(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> str | None:
    if len(set(map(separator_byte, given))) > 1:
        raise click.UsageError("incompatible tabs: -t names more than one separator")
    return given[0] if given else None


def _first_store(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> str | None:
    if len(set(given)) > 1:
        click.echo(f"shuttle: of several -T, only the first is used: {given[0]}", err=True)
    return given[0] if given else None


def _group(title: str, *options: Decorator) -> list[Decorator]:
    return [heading(title), *options]


_OUTPUT = _group(
    "Output",
    click.option(
        "-o",
        "--output",
        multiple=True,
        type=PATH,
        callback=_one_output,
        metavar="FILE",
        help="Write to FILE, which may be an input. Default: standard output.",
    ),
    flag("--parts", help="Write a folder of ordered files that don't overlap."),
    click.option(
        "--to", metavar="FORMAT", help="csv, tsv, jsonl or parquet. Default: by -o's extension."
    ),
    click.option(
        "--column-type",
        multiple=True,
        metavar="NAME=TYPE",
        help="A column's type in the output, such as zip=string or price=decimal(9,2). May repeat.",
    ),
    click.option(
        "--compression",
        metavar="CODEC",
        help="zstd, gzip, lz4 or none; also snappy or brotli for Parquet, and bz2 or xz for text.",
    ),
    click.option(
        "--partition-by",
        multiple=True,
        metavar="COLUMN",
        help="Write a Hive folder, COLUMN=VALUE, for each value. May repeat.",
    ),
    click.option("--shards", type=int, metavar="N", help="Write a folder of N files of even rows."),
    click.option("--file-size", metavar="SIZE", help="Write a folder of files of about SIZE."),
    flag("--overwrite", help="Replace an earlier output folder, once the new one is complete."),
)
_INPUT = _group(
    "Input",
    click.option(
        "--files0-from",
        type=PATH,
        metavar="FILE",
        help="Read the inputs' names from FILE, or from - for standard input. Each ends with NUL.",
    ),
    click.option(
        "--include",
        multiple=True,
        metavar="PATTERN",
        help="Read only the files that match. May repeat.",
    ),
    click.option(
        "--exclude",
        multiple=True,
        metavar="PATTERN",
        help="Leave out files that match. May repeat.",
    ),
    click.option(
        "--format",
        metavar="NAME",
        help="lines, numbers, records, csv, tsv, jsonl or parquet. Default: by the extension.",
    ),
    click.option("--encoding", metavar="NAME", help="The text's, such as utf-16. Default: UTF-8."),
    flag("-z", "--zero-terminated", help="Lines end with NUL, not newline."),
    click.option("--record-size", type=int, metavar="BYTES", help="The size of a binary record."),
    click.option(
        "--header", type=int, default=0, metavar="N", help="Keep the first N lines on top."
    ),
    click.option(
        "--header-prefix", metavar="TEXT", help="Keep leading lines that start so on top."
    ),
    click.option("--footer", type=int, default=0, metavar="N", help="Keep the last N lines last."),
    click.option(
        "--comment-prefix", metavar="TEXT", help="Move all lines that start so to the top."
    ),
)
_TABLES = _group(
    "Tables",
    flag("--no-header", help="A table's first row is data."),
    click.option("--delimiter", metavar="BYTE", help="What separates cells. Default: detected."),
    click.option("--quotes/--no-quotes", default=None, help="Whether quotes can enclose a cell."),
    click.option(
        "--escape",
        metavar="HOW",
        help='How a quote is written in a cell: backslash (\\") or quote (""). Default: detected.',
    ),
    click.option(
        "--null",
        multiple=True,
        metavar="TEXT",
        help="A cell that means no value, besides NA, null and the like. May repeat.",
    ),
)
_RESOURCES = _group(
    "Memory and threads",
    click.option(
        "-S",
        "--buffer-size",
        metavar="SIZE",
        help="The memory budget, such as 512M or 50%. A bare number is KiB.",
    ),
    click.option(
        "-T",
        "--temporary-directory",
        multiple=True,
        type=PATH,
        callback=_first_store,
        metavar="DIR",
        help="The store for what does not fit in memory.",
    ),
    click.option(
        "--compress-program",
        metavar="NAME",
        help="Compress what does not fit in memory. shuttle does that itself, and runs no program.",
    ),
    click.option("--parallel", type=click.IntRange(min=1), metavar="N", help="Use N threads."),
    click.option("--chunk-size", metavar="SIZE", help="The input that one sort task takes."),
    click.option("--batch-size", type=int, metavar="N", help="The most runs that one merge takes."),
)
top_option = click.option("--top", type=int, metavar="N", help="Write only the first N records.")


def record_command(
    name: str, examples: Sequence[str], cls: type[Subcommand] = Subcommand
) -> Callable[[Callable[..., Any]], Subcommand]:
    """A command that reads and writes records. The flags below this decorator are its own.

    The function gets all flags as keywords, and passes them to `run`.
    """

    def decorate(function: Callable[..., Any]) -> Subcommand:
        own = vars(function).pop("__click_params__", [])
        version = click.version_option(__version__, message="shuttle %(version)s")
        for decorator in reversed([version, *_OUTPUT, *_INPUT, *_TABLES, *_RESOURCES, job_options]):
            function = decorator(function)
        vars(function)["__click_params__"] += own  # click lists them from the last to the first
        function = click.argument("inputs", nargs=-1, type=PATH, metavar="[INPUT]...")(function)
        return subcommand(name, examples=examples, cls=cls)(function)

    return decorate


def run(
    name: str,
    inputs: tuple[str, ...],
    output: str | None,
    job: JobOptions,
    reporting: Reporting,
    **options: Any,
) -> None:
    """Call the function `name` of the Python API, and show its report."""
    if not options.get("check"):
        reporting.check_apart_from(output or "-")

    # Imported late, so that help and mistakes in flags need not wait for NumPy.
    from shuttle.sorting import api

    inputs = inputs or (("-",) if options["files0_from"] is None else ())
    report = getattr(api, name)(inputs, output, **vars(job) | options)
    reporting.show(report, output_is_stdout=output is None)


@record_command(
    "sort",
    examples=[
        "shuttle sort access.log -o sorted.log",
        "shuttle sort -t, -k3,3nr 'parts/*.txt' -o by-amount.txt",
        "shuttle sort sales.csv --by amount:desc -o sorted.csv",
    ],
    cls=GnuSortCommand,
)
@heading("Keys")
@click.option(
    "--by",
    multiple=True,
    metavar="COLUMN[:HOW]",
    help="Sort a table by a column's name or number, or a JSON path. HOW is any of :desc, :text, "
    ":number, :natural, :nocase, :date=FORMAT, :order=FILE and :nulls-first.",
)
@click.option(
    "-k",
    "--key",
    multiple=True,
    metavar="KEY",
    help="Sort by F[.C][OPTS][,F[.C][OPTS]]: fields, characters and any of bdfghiMnRrV.",
)
@click.option(
    "-t",
    "--field-separator",
    multiple=True,
    callback=one_separator,
    metavar="SEP",
    help="Split fields at this byte. Default: where blanks begin.",
)
@click.option("--key-size", type=int, metavar="BYTES", help="The size of the key that starts it.")
@heading("Order")
@flag("-n", "--numeric-sort", help="Compare decimal numbers, exactly.")
@flag("-g", "--general-numeric-sort", help="Compare floating-point numbers, such as 1e-3.")
@flag("-h", "--human-numeric-sort", help="Compare sizes, such as 2K and 1G.")
@flag("-V", "--version-sort", help="Compare the numbers within text by value.")
@flag("-M", "--month-sort", help="Compare month names, JAN to DEC.")
@flag("-R", "--random-sort", help="Order keys at random, with equal ones together.")
@click.option(
    "--random-source", type=PATH, metavar="FILE", help="Take the order of -R from this file."
)
@flag("-f", "--ignore-case", help="Treat lower case as upper case.")
@flag("-b", "--ignore-leading-blanks", help="Skip the blanks that start a key.")
@flag("-d", "--dictionary-order", help="Compare only letters, digits and blanks.")
@flag("-i", "--ignore-nonprinting", help="Compare only printable ASCII.")
@flag("-r", "--reverse", help="Sort in descending order.")
@flag("-s", "--stable", help="Keep lines whose keys are equal in input order.")
@heading("What to do")
@flag("-u", "--unique", help="Keep only the first of the lines whose keys are equal.")
@click.option(
    "--unique-by",
    multiple=True,
    metavar="COLUMN",
    help="Keep only the first row of each value, in the sort's order. May repeat.",
)
@top_option
@flag("-m", "--merge", help="Merge inputs that are already sorted.")
@flag("-c", "--check", help="Only check the order; print the first line that breaks it.")
@flag("-C", "check_quietly", help="As -c, but print nothing.")
def command(check: bool, check_quietly: bool, **options: Any) -> None:
    """Sort files, as `LC_ALL=C sort` does.

    An INPUT is a file, a folder, a glob or a URL. With none, or with -, read standard input.
    """
    if check and check_quietly:
        raise click.UsageError("options '-cC' are incompatible")
    try:
        run("sort", check=check or check_quietly, **options)
    except DisorderError:
        if check_quietly:
            raise click.exceptions.Exit(DISORDER) from None
        raise
