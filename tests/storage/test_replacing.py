"""Replacing an earlier output folder."""

import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from shuttle import cancel, storage
from shuttle.errors import StoreError
from shuttle.storage import AccessError, Location, claims
from shuttle.storage.replacing import old_files
from shuttle.storage.search import DataFinder, Filter
from tests.support.clusters import PATIENCE

OLD = {"a=1/part-00000.csv": b"old 1", "a=2/part-00000.csv": b"old 2", "_SUCCESS": b""}
NEW = {"a=1/part-00000.csv": b"new 1", "a=3/part-00000.csv": b"new 3"}


def fill(folder, files):
    for path, content in files.items():
        storage.put_file(folder / path, [content])


def staged(folder, files, token="token"):
    output = storage.stage_folder(folder, token, list(files), None, old_files(folder), True)
    return output, [output.write_part(i, "a", [data]) for i, data in enumerate(files.values())]


def data(folder):
    return [bytes(file.read()) for file in DataFinder(Filter()).find([folder])[0]]


def paths(folder):
    return [path for path, _ in old_files(folder)]


def test_new_files_take_the_place_of_the_old(folder):
    fill(folder, OLD)
    output, receipts = staged(folder, NEW)
    assert data(folder) == [b"old 1", b"old 2"]
    for _ in range(2):
        output.publish(receipts, durable=True)
        assert data(folder) == list(NEW.values())
    suffix = "" if folder.store.renames_folders else "-1"
    assert paths(folder) == ["_SUCCESS", *(f"a={a}/part-00000{suffix}.csv" for a in (1, 3))]
    assert [each.name for each in storage.list_folders(folder)] == ["a=1", "a=3"] or suffix


def test_an_abort_leaves_the_old_files(folder):
    fill(folder, OLD)
    staged(folder, NEW)[0].abort()
    assert paths(folder) == sorted(OLD)


@pytest.mark.parametrize("store", ["disk", "memory"])
@pytest.mark.parametrize("then", ["retry", "another run"])
def test_a_folder_is_whole_wherever_its_replacement_stops(request, monkeypatch, store, then):
    root = Location.parse(request.getfixturevalue(f"{store}_url"))
    seen = set()
    for last in itertools.count():
        folder, steps = root / str(last), itertools.count()
        fill(folder, OLD)
        output, receipts = staged(folder, NEW)
        with monkeypatch.context() as patch:
            for name in ("write", "remove", "rename"):
                patch.setattr(folder.store, name, failing(getattr(folder.store, name), steps, last))
            try:
                output.publish(receipts)
                break
            except StoreError:
                seen.add(tuple(data(folder)))
        if then == "another run":
            output.abort()
            output, receipts = staged(folder, NEW, "another")
        output.publish(receipts)
        assert data(folder) == list(NEW.values())
        assert len(paths(folder)) == 3
    assert seen == {(b"old 1", b"old 2"), (b"new 1", b"new 3")}


def failing(method, steps, last):
    def call(*arguments):
        if next(steps) >= last:
            raise StoreError("the disk is gone")
        return method(*arguments)

    return call


@pytest.mark.parametrize(
    "path",
    [
        *("notes.txt", "a=1/sales.csv", "backup/part-00000.csv", "_delta_log/0.json", ".git/x"),
        *("data_2024.csv", "data_0_notes.csv", "part-0.docx", "202601_01.csv", "060131_1200.jpg"),
        "k=.DS_Store/notes.txt",
    ],
)
def test_a_folder_with_other_files_is_refused(tmp_path, path):
    folder = Location.parse(tmp_path)
    fill(folder, {**OLD, path: b""})
    with pytest.raises(AccessError, match=f"{path} does not look like part of an output"):
        old_files(folder)


def test_the_outputs_of_other_tools_are_replaced(tmp_path):
    spark = "part-00000-5d1f0c3e-aa-c000.snappy.parquet"
    names = [spark, f".{spark}.crc", "._SUCCESS.crc", "part.0.parquet", "a=1/data_0.parquet"]
    names += ["data_12.csv.gz", "000001_0", "000000_0_copy_1.gz", f"{'a1' * 16}-0.parquet"]
    fill(folder := Location.parse(tmp_path), dict.fromkeys(names, b""))
    assert paths(folder) == sorted(names)


def test_files_behind_a_link_are_never_deleted(tmp_path):
    fill(Location.parse(tmp_path), {"elsewhere/part-00000.csv": b"", "out/_SUCCESS": b""})
    os.symlink(tmp_path / "elsewhere", tmp_path / "out/a=1")
    with pytest.raises(AccessError, match="is behind a link"):
        old_files(Location.parse(tmp_path / "out"))


def test_a_file_that_arrives_meanwhile_is_kept(tmp_path):
    fill(folder := Location.parse(tmp_path), OLD)
    output, receipts = staged(folder, NEW)
    fill(folder, {"a=2/part-00007.csv": b"late"})
    output.publish(receipts)
    assert data(folder) == [b"new 1", b"late", b"new 3"]


OTHER = dict(zip(NEW, [b"oth 1", b"oth 3"], strict=True))  # the same names and sizes


@pytest.mark.parametrize("old", [OLD, {}], ids=["an output", "nothing"])
def test_of_two_runs_that_began_together_the_later_changes_nothing(folder, old):
    storage.make_folder(folder)
    fill(folder, old)
    (first, receipts), (second, others) = staged(folder, NEW), staged(folder, OTHER, "other")
    first.publish(receipts)
    with pytest.raises(AccessError, match="changed meanwhile, as by another run"):
        second.publish(others)
    second.abort()
    assert data(folder) == list(NEW.values())
    assert not folder.store.starting_with(folder, ".shuttle-")


@pytest.mark.parametrize("store", ["disk", "memory"])
def test_a_run_that_began_amid_a_swap_waits_for_it(request, monkeypatch, store):
    fill(folder := Location.parse(request.getfixturevalue(f"{store}_url")) / "out", OLD)
    first, receipts = staged(folder, NEW)
    waits, remove, second = threading.Event(), folder.store.remove, []
    is_done = threading.Event()

    def sleep(_):
        waits.set()
        assert is_done.wait(PATIENCE)

    monkeypatch.setattr(claims, "cancel", SimpleNamespace(sleep=sleep, shielded=cancel.shielded))

    def interrupted(file):
        if file.name == "part-00000.csv" and file.parent.name == "a=2" and not second:
            output, others = staged(folder, OTHER, "other")
            second.append(pool.submit(output.publish, others))
            assert waits.wait(PATIENCE)
        remove(file)

    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(folder.store, "remove", interrupted)
        first.publish(receipts)
        is_done.set()
        with pytest.raises(AccessError, match="changed meanwhile"):
            second[0].result(PATIENCE)
    assert data(folder) == list(NEW.values())


def test_a_run_that_died_amid_its_swap_cannot_undo_a_later_one(tmp_path, monkeypatch):
    fill(folder := Location.parse(tmp_path), OLD)
    first, receipts = staged(folder, NEW)
    with monkeypatch.context() as patch, pytest.raises(StoreError, match="the disk is gone"):
        patch.setattr(folder.store, "rename", failing(None, itertools.count(), 0))
        first.publish(receipts)
    storage.put_file(
        claims.FolderClaim(folder, "token").place / "wanted", []
    )  # as a kill leaves it
    second, others = staged(folder, OTHER, "other")
    second.publish(others)
    with pytest.raises(AccessError, match="changed meanwhile"):
        first.publish(receipts)
    assert data(folder) == list(OTHER.values())
