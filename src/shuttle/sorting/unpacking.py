"""From the names of a sort's inputs to files that can be read anywhere and more than once."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

from shuttle import storage
from shuttle.errors import InputError, UsageError
from shuttle.sizes import KIB, MIB
from shuttle.sorting.compression import ARCHIVES, CODECS, extensions, is_archive
from shuttle.sorting.encodings import Encoding, decoded
from shuttle.sorting.inputs import Input, InputPacking, packed_blocks
from shuttle.sorting.options import SortOptions
from shuttle.sorting.spool import (
    STANDARD_INPUT,
    Content,
    read_stream,
    spool,
    standard_input_file,
)
from shuttle.storage import Location, Source
from shuttle.storage.search import DataFinder, Filter, natural_key
from shuttle.storage.store import in_parallel

_HEADS = 4 * KIB, 256 * KIB  # of each compressed file's content, kept to detect and to sample
_ALL_HEADS = 8 * MIB
_MERGED_AT_ONCE = 16  # each decompressor holds megabytes


class Unpacked(NamedTuple):
    """`encoding` is that which the inputs had, if they have been turned into UTF-8."""

    inputs: list[Input]
    notes: tuple[str, ...]
    encoding: Encoding | None


class _File(NamedTuple):
    name: str
    body: Source | Content
    original: Source | None
    codec: str | None = None  # the extension of the codec that `body` is in; None until it is known


def open_inputs(names: Sequence[str], options: SortOptions, stack: ExitStack) -> Unpacked:
    """Find each name's files. What tasks could not read is copied, and lasts as `stack` does."""
    finder = DataFinder(Filter(*options.filters, ARCHIVES))
    store = partial(_stored, options.store, stack)
    # Every name is looked up before any stream is read, so that a typo costs no piped data.
    files = _find(names, options, finder)
    files = [_with_codec(each) for each in store(files, at_once=False)]
    if not _may_stay_packed(files, options):
        files = store([_decompressed(each) for each in files])
    if any(is_archive(each.name) for each in files):
        files = [member for each in files for member in _members(each, finder)]
        files = store([_decompressed(_with_codec(each)) for each in store(files)])
    if not files and (finder.notes or any(options.filters)):
        why = "; ".join(finder.notes) or "none passes --include and --exclude"
        raise InputError(f"{names[0]} has no file to sort: {why}")
    inputs = _inputs(files)
    if any(each.packing and each.read(0, 5) == b"PAR1\x15" for each in inputs):
        files = store([_decompressed(each) for each in files])  # Parquet is read from its end
        inputs = _inputs(files)
    keyed = options.names_keys and (options.format or "jsonl").lower() == "jsonl"
    encoding = Encoding.to_convert(options.encoding, inputs, keyed)
    if encoding and options.encoding:
        spellings: dict[str, bytes] = {}
        contents = (partial(decoded, each, options.encoding, spellings) for each in inputs)
        pairs = zip(files, contents, strict=True)
        inputs = _inputs(store([file._replace(body=each, codec="") for file, each in pairs]))
        encoding = replace(encoding, spellings=tuple(sorted(spellings.items())))
    return Unpacked(inputs, finder.notes, encoding)


def _find(names: Sequence[str], options: SortOptions, finder: DataFinder) -> list[_File]:
    places = {
        place: location
        for place, name in enumerate(names)
        if name != STANDARD_INPUT
        and not storage.is_stream(location := Location.parse(name, options.storage_options))
    }
    if not places and any(options.filters):
        raise UsageError("--include and --exclude choose among files, and only a pipe was given")
    found = dict(zip(places, finder.find(list(places.values())), strict=True))
    files = []
    for place, name in enumerate(names):
        if place not in found:
            redirected = standard_input_file() if name == STANDARD_INPUT else None
            content = partial(read_stream, name, CODECS.get(extensions(name)[1]))
            files.append(_File(name, redirected or content, redirected, codec=""))
        for source in found.get(place, ()):
            as_typed = source.location.is_local and not source.relative  # a URL may hold a password
            files.append(_File(name if as_typed else str(source.location), source, source))
    return files


def _with_codec(file: _File) -> _File:
    """The file, with the codec that its name says."""
    if file.codec is not None:
        return file
    assert isinstance(file.body, Source)
    extension, codec = extensions(file.name)
    if codec and extension == ".parquet" and file.body.read(0, 4) == b"PAR1":
        codec = ""  # pandas suggests the name `data.parquet.gzip`
    if codec and not file.body.size:
        raise InputError(
            f"{file.name} is cut short: it is empty, and {CODECS[codec].name} never is"
        )
    return file._replace(codec=codec)


def _may_stay_packed(files: Sequence[_File], options: SortOptions) -> bool:
    """Whether all that reads the compressed files will read them in order."""
    if options.footer or options.comment or (options.merge and len(files) > _MERGED_AT_ONCE):
        return False
    return not any(is_archive(each.name) for each in files)


def _decompressed(file: _File) -> _File:
    if not (file.codec and isinstance(source := file.body, Source)):
        return file
    read = CODECS[file.codec].read
    return file._replace(body=lambda: read(packed_blocks(source, 0, MIB), file.name), codec="")


def _members(file: _File, finder: DataFinder) -> list[_File]:
    if not is_archive(file.name):
        return [file]
    from shuttle.sorting import archives

    assert isinstance(file.body, Source)
    found = sorted(archives.members(file.name, file.body), key=lambda each: natural_key(each[0]))
    # Filters see a member as they would if its archive were a folder.
    above = f"{file.original.relative}/" if file.original and file.original.relative else ""
    chosen = finder.choose(file.name.removesuffix(f"/{above[:-1]}"), [above + p for p, _ in found])
    members: list[_File] = []
    for path, body in (each for each, kept in zip(found, chosen, strict=True) if kept):
        if is_archive(path):
            raise InputError(f"{file.name} holds another archive, {path}; unpack the outer one")
        original = file.original and replace(
            file.original,
            location=file.original.location / path,
            relative=above + path,
            size=file.original.size * (not members),  # the archive's bytes count once
        )
        members.append(_File(f"{file.name}/{path}", body, original))
    return members


def _stored(
    store: str | None, stack: ExitStack, files: Sequence[_File], at_once: bool = True
) -> list[_File]:
    """The files, with each content copied to scratch."""
    contents = [(each.name, each.body) for each in files if not isinstance(each.body, Source)]
    copies = iter(spool(contents, at_once, store, stack) if contents else ())
    return [f if isinstance(f.body, Source) else f._replace(body=next(copies)) for f in files]


def _inputs(files: Sequence[_File]) -> list[Input]:
    packed = [each for each in files if each.codec]
    head = min(max(_ALL_HEADS // max(len(packed), 1), _HEADS[0]), _HEADS[1])

    def packing(file: _File) -> InputPacking:
        return InputPacking.of(file.name, cast(Source, file.body), file.codec or "", head)

    # Threads would only pass the GIL about, unless they wait for a store or a slow codec.
    is_quick = all(cast(Source, f.body).location.is_local and f.codec != ".bz2" for f in packed)
    packings = iter((map if is_quick else in_parallel)(packing, packed))
    return [
        Input(
            file.name,
            cast(Source, file.body),
            original=file.original,
            packing=next(packings) if file.codec else None,
        )
        for file in files
    ]
