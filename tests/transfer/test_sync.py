"""`sync`, `check`, manifests and streams."""

import io
import json
import os
import stat
import sys
import time
import tracemalloc
from pathlib import Path

import pytest
from awscrt.checksums import crc64nvme

import shuttle
from shuttle import storage, system
from shuttle.cli.main import run
from shuttle.errors import InputError, ShuttleError, StoreError, UsageError
from shuttle.sizes import MIB
from shuttle.storage import Location, Source
from shuttle.storage.attributes import Attributes
from shuttle.storage.local import LocalStore
from shuttle.storage.trees import Tree
from shuttle.transfer.compare import is_settled
from tests.servers import Refusal
from tests.support.clusters import wait_until
from tests.transfer.support import contents, fill, noise, open_uploads

# In the order of S3's keys, `a.txt` comes between `a` and `a/x`.
TREE = {"a/x": b"1", "a.txt": b"2", "a0": b"", "b/c/d": noise(70_000), "é 日本": b"3"}
BIG = noise(6 * MIB)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def reads(monkeypatch):
    """The names of the files whose bytes are read."""
    names, read = [], Source._read_into
    monkeypatch.setattr(
        Source, "_read_into", lambda s, *a, **k: names.append(s.location.name) or read(s, *a, **k)
    )
    return names


def settled(url):
    """`url`, once any change to its files would show in their times."""
    wait_until(lambda: all(map(is_settled, storage.find_sources(url))))
    return url


def counts(report):
    return report.files, report.skipped, report.deleted


def manifest(path="manifest"):
    return {line["path"]: line for line in map(json.loads, Path(path).read_text().splitlines())}


def outcomes(path="manifest"):
    return {name: line["outcome"] for name, line in manifest(path).items()}


def mode(url):
    return storage.file_info(Location.parse(url)).mode


@pytest.mark.parametrize(
    "origin, goal",
    [("disk", "disk"), ("disk", "s3"), ("s3", "disk"), ("s3", "s3"), ("s3", "hdfs")],
)
def test_a_sync_copies_what_differs_and_deletes_the_rest(url_in, origin, goal, reads):
    source, target = settled(fill(url_in(origin), TREE)), url_in(goal)
    assert counts(shuttle.sync(source, target)) == (5, 0, 0)
    reads.clear()
    assert counts(shuttle.sync(source, target, delete=True)) == (0, 5, 0)
    assert "d" not in reads
    fill(source, {"a/x": b"!", "new": b"n"})
    fill(target, {"a/y": b"", "gone/deep/z": b"z", "b/c/d": noise(70_000, 1)})
    assert counts(shuttle.sync(source, target, delete=True, dry_run=True)) == (3, 3, 2)
    assert counts(shuttle.sync(source, target, delete=True)) == (3, 3, 2)
    assert contents(target) == contents(source)
    assert not storage.file_info(Location.parse(f"{target}/gone"))


def test_a_sync_finds_each_change_among_files_that_are_unchanged():
    files = {f"{folder}{name}": b"1" for folder in ("", "a/", "a/b/", "c/") for name in "wxyz"}
    shuttle.sync(settled(fill("src", files)), "out")
    fill("src", {"a/w": b"2", "a/b/new": b"3"})
    fill("out", {"a/x": b"4", "c/extra": b"5", "w0/extra": b"6"})
    os.unlink("src/a/b/y")
    os.rename("out/z", "z")
    os.symlink("../z", "out/z")  # to a file whose note still fits
    assert counts(shuttle.sync(settled("src"), "out", delete=True, exclude="/c/w")) == (4, 11, 3)
    assert contents("out") == contents("src")
    assert not os.path.islink("out/z")


@pytest.mark.parametrize("goal", ["disk", "s3", "webhdfs", "memory"])
def test_an_older_file_of_the_same_size_that_is_renamed_onto_a_source_is_copied(url_in, goal):
    folder = settled(fill(url_in("hdfs"), {"older": b"1", "in/part": b"2"}))
    target, top = url_in(goal), Location.parse(folder)
    shuttle.copy(f"{folder}/in", target, skip_existing=True)
    top.store.rename(top / "older", top / "in/part")
    assert shuttle.copy(f"{folder}/in", target, skip_existing=True).files == 1
    assert contents(target) == {"part": b"1"}


def test_a_source_that_is_rewritten_with_its_old_time_is_copied():
    shuttle.sync(settled(fill("src", {"f": b"1"})), "out")
    before = os.stat("src/f")
    Path("src/f").write_bytes(b"2")
    os.utime("src/f", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert shuttle.sync("src", "out").files == 1


def test_a_copy_of_another_tools_is_compared_once_and_checksum_always_compares(reads):
    settled(fill("src", {"same": b"1", "other": b"2"}))
    fill("out", {"same": b"1", "other": b"3"})
    assert counts(shuttle.sync("src", "out")) == (1, 1, 0)
    before = os.stat("out/same")
    Path("out/same").write_bytes(b"?")  # as a failing disk would
    os.utime("out/same", ns=(before.st_atime_ns, before.st_mtime_ns))
    reads.clear()
    assert (counts(shuttle.sync("src", "out")), reads) == ((0, 2, 0), [])
    assert counts(shuttle.sync("src", "out", checksum=True)) == (1, 1, 0)
    assert contents("out") == contents("src")


@pytest.mark.parametrize("call", [shuttle.copy, shuttle.sync])
def test_a_large_copy_has_a_note_only_if_its_bytes_are_on_the_disk(call, monkeypatch):
    synced = []
    monkeypatch.setattr(system, "sync", lambda descriptor: synced.append(os.fstat(descriptor)))
    call(settled(fill("src", {"f": BIG})), "out", part_size=2)
    is_synced = os.stat("out/f").st_ino in [each.st_ino for each in synced]
    assert bool(system.get_note("out/f")) == is_synced == (call is shuttle.sync)


def test_without_extended_attributes_contents_are_compared(monkeypatch):
    monkeypatch.delattr(os, "setxattr", raising=False)
    monkeypatch.delattr(os, "getxattr", raising=False)
    shuttle.sync(settled(fill("src", {"a": b"1", "b": b"2"})), "out")
    assert counts(shuttle.sync(fill("src", {"a": b"3"}), "out")) == (1, 1, 0)


def test_delete_refuses_a_source_that_is_empty_missing_or_inside():
    fill("out", TREE)
    os.makedirs("empty/folder")
    for source, options, message in [
        ("empty", {}, "would empty"),
        (fill("src", {"f": b""}), {"include": "*.csv"}, "would empty"),
        ("missing", {}, "no such file"),
        ("out/b", {}, "which holds it"),
        ("src/*", {}, "needs one folder"),
    ]:
        with pytest.raises(ShuttleError, match=message):
            shuttle.sync(source, "out", delete=True, **options)
    assert contents("out") == TREE


def test_a_listing_that_breaks_off_deletes_nothing(url_in, proxy):
    source = fill(url_in("s3"), {"f": b"1"})
    proxy.inject(Refusal(403, "AccessDenied"), r"list-type=2(?!.*max-keys)")
    with pytest.raises(StoreError, match="denied"):
        options = {"endpoint_url": proxy.url}
        shuttle.sync(source, fill("out", TREE), delete=True, source_options=options)
    assert contents("out") == TREE


def test_delete_spares_what_is_excluded_unmounted_or_behind_a_link():
    fill("src", {"f": b"1", "linked/f": b"2"})
    os.symlink("/no/such/mount", "src/data")
    fill(".", {"out/data/backup": b"3", "out/x.tmp": b"4", "other/own": b"5", "third/own": b"6"})
    os.symlink("../other", "out/linked")
    os.symlink("../third", "out/extra")
    assert counts(shuttle.sync("src", "out", delete=True, exclude="*.tmp")) == (2, 0, 1)
    assert contents("out/linked") == {"f": b"2"}
    assert sorted(os.listdir("out")) == ["data", "f", "linked", "x.tmp"]
    assert (contents("other"), contents("third")) == ({"own": b"5"}, {"own": b"6"})
    assert contents("out/data") == {"backup": b"3"}


@pytest.mark.parametrize("to", ["v1", "../src/v1"])
def test_an_old_link_in_the_backup_spoils_neither_the_backup_nor_the_source(to):
    files = {"v1/f": b"1", "v2/f": b"22"}
    shuttle.sync(settled(fill("src", files)), "out")
    os.symlink(to, "out/latest")
    os.symlink(f"{to}/f", "out/file")
    os.symlink("v2", "src/latest")
    os.symlink("v2/f", "src/file")
    for skips in (False, True):
        with pytest.raises(UsageError, match=r"both be copied|one of the sources"):
            shuttle.copy("src", "out", skip_existing=skips)
    assert counts(shuttle.sync("src", "out", delete=True)) == (2, 2, 0)
    assert contents("out") == contents("src") == files | {"latest/f": b"22", "file": b"22"}


def test_delete_spares_what_a_link_in_the_source_leads_to():
    fill(".", {"src/f": b"1", "out/moved/g": b"2", "out/extra": b""})
    os.symlink("../out/moved", "src/link")
    assert shuttle.sync("src", "out", delete=True).deleted == 1
    assert contents("src") == {"f": b"1", "link/g": b"2"}


def test_delete_refuses_a_source_inside_under_another_spelling(url_in, webhdfs_url):
    source = fill(f"{(top := url_in('hdfs'))}/in", {"f": b"1"})
    other = Location.parse(webhdfs_url).with_path(Location.parse(top).path)
    with pytest.raises(UsageError, match="which holds it"):
        shuttle.sync(source, str(other), delete=True)
    assert contents(top) == {"in/f": b"1"}


@pytest.mark.parametrize("pattern", ["/logs", "./logs/"])
def test_a_pattern_can_be_held_to_the_top(pattern):
    fill(".", {"src/a/logs": b"1", "out/logs/f": b"2"})
    shuttle.sync("src", "out", delete=True, exclude=pattern)
    assert contents("out") == {"a/logs": b"1", "logs/f": b"2"}


def test_a_source_that_turned_private_closes_its_copy_under_checksum():
    shuttle.sync(fill("src", {"f": b"1"}), "out")
    os.chmod("out/f", 0o644)
    os.chmod("src/f", 0o600)
    assert [shuttle.sync("src", "out", checksum=True).files for _ in range(2)] == [1, 0]
    assert stat.S_IMODE(os.stat("out/f").st_mode) == 0o600


@pytest.mark.parametrize("call", [shuttle.copy, shuttle.sync])
def test_the_files_of_a_private_folder_stay_private_in_an_open_one(call):
    fill("src", {"own/sub/f": b"1", "shared": b"2"})
    os.makedirs("out/own")
    for path, mode in {"src/own": 0o700, "src/own/sub/f": 0o644, "out/own": 0o755}.items():
        os.chmod(path, mode)
    call(settled("src"), "out")
    assert stat.S_IMODE(os.stat("out/own/sub/f").st_mode) == 0o600
    assert os.stat("out/shared").st_mode == os.stat("src/shared").st_mode
    assert counts(shuttle.sync("src", "out")) == (0, 2, 0)


def test_a_tree_that_is_too_deep_is_an_error():
    fill("src", {"a/" * 200 + "f": b"1"})
    assert shuttle.sync("src", "out").files == 1
    os.mkdir("src/" + "a/" * 201)
    with pytest.raises(InputError, match="over 200 folders deep"):
        shuttle.sync("src", "out")


def test_neither_a_copy_nor_a_report_replaces_the_log_behind_a_descriptor():
    fill(".", {"f": b"1", "log": b"earlier"})
    with open("log", "ab") as log:
        assert run(["cp", "f", f"/dev/fd/{log.fileno()}"]) == 2
        assert run(["cp", "f", "copy", f"--report=/dev/fd/{log.fileno()}"]) == 0
    assert Path("log").read_bytes().startswith(b'earlier{\n  "job"')


def test_a_manifest_does_not_take_the_place_of_the_copy():
    fill(".", {"f": b"1"})
    assert run(["cp", "f", "copy", "--manifest", "./copy"]) == 2
    assert os.listdir() == ["f"]


@pytest.mark.parametrize(
    "word", ["sftp://me:hunter2@127.0.0.1/x", "http://127.0.0.1/x?sig=hunter2", "secret=hunter2"]
)
def test_a_stray_argument_is_reported_without_its_secret(word, capsys):
    assert run(["sync", "a", "b", word, "--report", "report"]) == 2
    said = Path("report").read_text() + capsys.readouterr().err
    assert "***" in said
    assert "hunter2" not in said


def test_delete_keeps_a_buckets_old_versions_and_a_key_under_another_spelling(s3_url, s3_server):
    client, bucket = s3_server.client(), s3_url[5:]
    client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    shuttle.sync(fill("src", {"f": b"1"}), fill(f"{s3_url}/out", {"old": b"2"}), delete=True)
    assert client.list_object_versions(Bucket=bucket, Prefix="out/old")["Versions"]
    client.put_object(Bucket=bucket, Key="in/a//b", Body=b"x")
    for _ in range(2):
        shuttle.sync(f"{s3_url}/in", "down", delete=True)
        assert contents("down") == {"a/b": b"x"}


def test_keep_going_copies_the_rest_and_a_manifest_serves_to_retry():
    fill("src", {"ok": b"1", "small": b"2", "large": BIG, "fine/large": BIG})
    fill("out", {"small/in the way": b"", "large/in the way": b"", "extra": b""})
    os.symlink(".", "src/fine/loop")
    flags = ["--delete", "--part-size=2", "--manifest=manifest"]
    assert run(["sync", "src", "out", "--keep-going", "--report=report", *flags]) == 2
    report = json.loads(Path("report").read_text())
    assert (report["files"], len(report["failed"]), report["deleted"]) == (2, 3, 0)
    assert "3 files failed, so nothing was deleted" in report["error"]["message"]
    assert outcomes() == {
        **dict.fromkeys(["ok", "fine/large"], "copied"),
        **dict.fromkeys(["small", "large", "fine/loop"], "failed"),
        **dict.fromkeys(["extra", "small/in the way", "large/in the way"], "extra"),
    }
    assert manifest()["fine/large"]["checksum"] == f"crc64nvme:{crc64nvme(BIG):016x}"
    assert "is a folder" in manifest()["small"]["error"]
    for name in ("out/small", "out/large", "src/fine/loop"):
        storage.remove_tree(Location.parse(name))
    fill("src", {"fine/loop/f": b"3", "ok": b"not listed"})
    assert run(["sync", "src", "out", "--files-from=manifest", "--manifest=manifest"]) == 0
    assert outcomes() == dict.fromkeys(["small", "large", "fine/loop/f"], "copied")
    assert contents("out") == contents("src") | {"ok": b"1", "extra": b""}


def test_a_file_that_fails_on_its_way_to_s3_leaves_no_upload(url_in, s3_server, s3_url, proxy):
    target, options = url_in("s3"), {"endpoint_url": proxy.url}
    proxy.inject(Refusal(403, "AccessDenied"), "/bad.*partNumber=2")
    with pytest.raises(StoreError, match="1 file failed") as error:
        source = fill("src", {"bad": BIG, "good": BIG})
        shuttle.copy(source, target, part_size=5, keep_going=True, destination_options=options)
    assert [path for path, _ in error.value.report.failed] == ["bad"]
    assert (contents(target), open_uploads(s3_server, s3_url)) == ({"good": BIG}, [])


def test_a_copy_that_stops_still_writes_its_manifest():
    fill(".", {"src/f": b"1", "out/f/in the way": b""})
    with pytest.raises(StoreError, match="is a folder"):
        shuttle.sync("src", "out", delete=True, manifest="manifest")
    assert outcomes() == {"f": "unfinished", "f/in the way": "extra"}


def test_a_manifest_has_the_checksums_of_skipped_files_without_reading_them_each_time(reads):
    shuttle.sync(settled(fill("src", {"f": b"data"})), "out")
    for expected in (["f"], ["manifest"]):
        reads.clear()
        shuttle.sync("src", "out", manifest="manifest")
        assert (manifest()["f"]["checksum"], reads) == (
            f"crc64nvme:{crc64nvme(b'data'):016x}",
            expected,
        )


@pytest.mark.parametrize("store", ["disk", "s3"])
@pytest.mark.parametrize(
    "text",
    [b"a.txt\nb\n", b"\xef\xbb\xbf./a.txt\r\n\r\nb/", "a.txt\r\nb".encode("utf-16"), b"a.txt\0b\0"],
)
def test_a_list_of_files_is_read_as_people_save_it(url_in, store, text):
    Path("list").write_bytes(text)
    shuttle.copy(fill(url_in(store), TREE), "out", files_from="list")
    assert contents("out").keys() == {"a.txt", "b/c/d"}


def test_a_listed_file_that_is_missing_is_an_error():
    with pytest.raises(InputError, match=r"src/a/nope: no such"):
        shuttle.sync(fill("src", TREE), "out", files_from=["a.txt", "a/nope"])
    assert not os.path.exists("out")


@pytest.mark.parametrize("goal", ["disk", "hdfs"])
def test_a_private_file_or_folder_stays_private(url_in, goal):
    files = {"secret": b"1", "large": BIG, "replaced": b"2", "open": b"3", "closed/f": b"4"}
    source, target = fill("src", files), fill(url_in(goal), {"replaced": b"old"})
    for name, bits in {"secret": 0o600, "large": 0o640, "replaced": 0o600, "closed": 0o700}.items():
        os.chmod(f"src/{name}", bits)
    os.chmod("src/open", 0o755)
    usual = mode(f"{target}/replaced")
    shuttle.copy(source, target, part_size=2)
    modes = [mode(f"{target}/{name}") for name in ("secret", "large", "replaced", "open", "closed")]
    assert modes == [0o600, usual & 0o770, 0o600, usual, 0o700]


@pytest.mark.parametrize("preserve", ["", "mode"])
@pytest.mark.parametrize("is_member", [True, False])
def test_what_one_group_may_read_is_not_opened_to_another(preserve, is_member, monkeypatch):
    def refuse(*_):
        raise PermissionError

    fill("src", {"small": b"1", "large": BIG, "folder/f": b"2"})
    modes, group = {"small": 0o640, "large": 0o640, "folder": 0o750}, another_group()
    for name, bits in modes.items():
        os.chown(f"src/{name}", -1, group)
        os.chmod(f"src/{name}", bits)
    if not is_member:
        monkeypatch.setattr(os, "chown", refuse)
    shuttle.sync("src", "out", preserve=preserve, part_size=2)
    for name, bits in modes.items():
        expected = (group, bits) if is_member else (os.getegid(), bits & 0o700)
        assert (os.stat(f"out/{name}").st_gid, mode(f"out/{name}") & ~0o020) == expected


def test_a_file_has_its_group_before_it_has_its_bytes():
    group, seen = another_group(), []

    def buffers():
        seen.extend(os.stat(each).st_gid for each in os.scandir("out"))
        yield b"secret"

    attributes = Attributes(mask=0o770, group=group)
    file = Location.parse("out/file")
    LocalStore(file).write(file, buffers(), False, None, attributes=attributes)
    assert seen == [group]


def another_group():
    others = {*os.getgroups(), *[4321] * (os.geteuid() == 0)} - {os.getegid()}
    return min(others) if others else pytest.skip("this user has one group")


@pytest.mark.parametrize(("preserve", "bits"), [((), 0o755), ((), 0o750), ("mode", 0o750)])
def test_a_folder_of_one_group_is_not_opened_to_another_by_one_that_is_there(preserve, bits):
    group = another_group()
    fill("src", {"ours": b"1", "theirs": b"2"})
    os.mkdir("out")
    for path, each in {"src": 0o750, "out": bits, "src/ours": 0o644, "src/theirs": 0o644}.items():
        os.chmod(path, each)
    for path in ("src", "src/theirs"):
        os.chown(path, -1, group)
    shuttle.sync("src", "out", preserve=preserve)
    if preserve:
        assert (os.stat("out").st_gid, mode("out")) == (group, 0o750)
    else:
        assert mode("out/ours") == 0o600
        assert (os.stat("out/theirs").st_gid, mode("out/theirs") & ~0o020) == (group, 0o640)


def test_a_new_mode_in_s3_reaches_a_copy_that_was_current(url_in):
    middle = url_in("s3")
    shuttle.sync(settled(fill("src", {"f": b"1"})), middle, preserve="mode")
    shuttle.sync(middle, "back")
    os.chmod("src/f", 0o600)
    written = storage.file_info(Location.parse(f"{middle}/f")).mtime
    wait_until(lambda: time.time() > written + 1.1)  # S3's times are in seconds
    shuttle.sync("src", middle, preserve="mode")
    assert (shuttle.sync(middle, "back").files, mode("back/f")) == (1, 0o600)


@pytest.mark.parametrize("verify", [True, False])
def test_a_private_file_stays_private_by_way_of_s3(url_in, proxy, verify):
    files = {"secret": b"1", "empty": b"", "large": BIG, "closed/f": b"2", "open": b"3"}
    source, middle = fill("src", files), url_in("s3")
    for name, bits in {"secret": 0o600, "empty": 0o600, "large": 0o600, "closed": 0o700}.items():
        os.chmod(f"src/{name}", bits)
    os.chmod(source, 0o755)
    shuttle.sync(source, middle, preserve="mode")
    fill("back", {"secret": b"1"})  # the same bytes, and open
    shuttle.sync(middle, "back", part_size=5, verify=verify)
    assert [mode(f"back/{name}") for name in files] == [0o600] * 4 + [mode("src/open")]
    shuttle.copy([f"{middle}/open", f"{middle}/secret"], "joined", concat=True)
    assert mode("joined") == 0o600
    options = {"storage_options": {"endpoint_url": proxy.url}, "verify": verify}
    shuttle.copy(middle, "again", include="secret", **options)
    assert mode("again/secret") == 0o600
    assert [each.split()[0] for each in proxy.requests if "secret" in each] == ["GET"]


@pytest.mark.parametrize("middle", ["disk", "s3", "hdfs", "webhdfs"])
def test_times_and_modes_survive_a_round_trip(url_in, middle):
    fill("src", {"small": b"1", "large": BIG})
    for name, bits in (("small", 0o751), ("large", 0o444)):
        os.chmod(f"src/{name}", bits)
        os.utime(f"src/{name}", ns=(0, 1_500_000_000_123_000_000))
    target, options = url_in(middle), {"preserve": "times,mode", "part_size": 5}
    shuttle.sync(settled("src"), target)
    assert shuttle.sync("src", target, **options).files == 2
    assert shuttle.sync("src", target, **options).skipped == 2
    shuttle.sync(target, "back", **options)
    for name in ("small", "large"):
        there, back = os.stat(f"src/{name}"), os.stat(f"back/{name}")
        assert (back.st_mode, back.st_mtime_ns) == (there.st_mode, there.st_mtime_ns)


def test_links_are_kept_and_never_written_through_once_the_source_has_a_file_there():
    fill(".", {"src/f": b"1", "outside/x": b"mine"})
    links = {"file": "f", "folder": "../outside", "broken": "nowhere"}
    for name, to in links.items():
        os.symlink(to, f"src/{name}")
    for expected in ((4, 0, 0), (0, 4, 0)):
        assert counts(shuttle.sync("src", "out", preserve="links", delete=True)) == expected
    assert {name: os.readlink(f"out/{name}") for name in links} == links
    for name in links:
        os.unlink(f"src/{name}")
    shuttle.sync(
        fill("src", {"file": b"2", "folder/x": b"3"}), "out", preserve="links", delete=True
    )
    assert (contents("out"), contents("outside")) == (contents("src"), {"x": b"mine"})
    assert not any(stat.S_ISLNK(each.lstat().st_mode) for each in Path("out").iterdir())


@pytest.mark.parametrize("by_server", [True, False], ids=["by the server", "through shuttle"])
@pytest.mark.parametrize("part_size", [None, 5], ids=["whole", "in parts"])
def test_s3_metadata_survives(s3_url, s3_server, by_server, part_size):
    client, bucket = s3_server.client(), s3_url[5:]
    own = {"ContentType": "text/csv", "CacheControl": "no-cache", "Metadata": {"owner": "ann"}}
    client.put_object(Bucket=bucket, Key="in/f", Body=BIG, ContentEncoding="gzip", **own)
    options = {"source_options": None if by_server else s3_server.options, "part_size": part_size}
    for call in (shuttle.copy, shuttle.sync):
        report = call(f"{s3_url}/in", f"{s3_url}/{call.__name__}", **options)
        found = client.head_object(Bucket=bucket, Key=f"{call.__name__}/f")
        assert (found["ContentType"], found["CacheControl"]) == ("text/csv", "no-cache")
        assert (found["ContentEncoding"], found["Metadata"]["owner"]) == ("gzip", "ann")
        assert not report.job


def test_a_large_object_is_copied_within_s3_in_one_request(url_in, proxy):
    source, target = fill(url_in("s3"), {"f": bytes(17 * MIB)}), url_in("s3")
    shuttle.copy(source, target, storage_options={"endpoint_url": proxy.url})
    assert [each.split()[0] for each in proxy.requests if each[0] == "P"] == ["PUT"]


@pytest.mark.parametrize("goal", ["disk", "s3", "hdfs"])
def test_check_finds_each_kind_of_difference(url_in, goal, capsys):
    source, target = fill("src", TREE | {"big": BIG}), url_in(goal)
    shuttle.copy(source, target, part_size=5)
    assert run(["check", source, target]) == 0
    fill(source, {"big": BIG[:-1] + b"?", "a.txt": b"?", "new": b""})
    fill(target, {"a/y": b""})
    assert run(["check", source, target, "--manifest=manifest"]) == 1
    assert capsys.readouterr().out == "different: a.txt\nextra: a/y\ndifferent: big\nmissing: new\n"
    assert shuttle.sync(source, target, files_from="manifest", checksum=True).files == 3
    assert shuttle.check(source, target, exclude="y").same == 7
    assert not shuttle.check(f"{source}/a.txt", f"{target}/a/x")
    assert run(["check", source, f"{target}/missing"]) == 2


@pytest.mark.parametrize("store", ["disk", "s3", "hdfs"])
def test_a_stream_goes_in_and_comes_out(url_in, store, monkeypatch, capfdbinary):
    folder, data = url_in(store), BIG * 2
    monkeypatch.setattr("shuttle.storage.s3.bucket._REQUEST", 5 * MIB)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert run(["cp", "-", f"{folder}/new/f"]) == 0
    assert run(["cp", f"{folder}/new/f", "-"]) == 0
    assert run(["cp", fill(folder, {"z": b"end"}), "-", "--concat"]) == 0
    assert capfdbinary.readouterr().out == data * 2 + b"end"


def test_damage_on_the_way_to_standard_output_is_an_error(url_in, proxy, capfdbinary):
    source = fill(url_in("s3"), {"f": BIG * 2})
    proxy.inject("flip-reply", "^GET [^?]*$")
    with pytest.raises(StoreError, match="discard it"):
        shuttle.copy(f"{source}/f", "-", source_options={"endpoint_url": proxy.url})


def test_an_empty_key_keeps_its_place_unless_it_marks_a_folder(s3_url, s3_server):
    keys = {
        "a": b"",
        "a-": b"",
        "a.b": b"1",
        "a/b": b"",
        "c": b"",
        "c.d": b"1",
        "e/": b"",
        "f": b"",
    }
    for key, data in keys.items():
        s3_server.client().put_object(Bucket=s3_url[5:], Key=key, Body=data)
    names = [entry.name for entry in Tree(Location.parse(s3_url))]
    assert names == ["a-", "a.b", "a/b", "c", "c.d", "f"]


def test_memory_does_not_grow_with_the_files_that_are_unchanged():
    def peak(folders):
        for folder in folders:
            os.makedirs(f"src/{folder}")
            for name in range(100):
                Path(f"src/{folder}/{name}").touch()
        shuttle.sync(settled("src"), "out")
        tracemalloc.start()
        try:
            assert shuttle.sync("src", "out", delete=True).skipped == 100 * folders.stop
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few = peak(range(2))
    assert peak(range(2, 22)) - few < 2000 * 50
