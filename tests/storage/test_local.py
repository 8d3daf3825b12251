import errno
import os
import stat
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from shuttle import storage
from shuttle.errors import InputError, StoreFullError
from shuttle.storage import Location

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")


@pytest.fixture(params=["known sizes", "unknown sizes", "one step"])
def publish(request):
    def publish(path):
        location = Location.parse(path)
        if request.param == "one step":
            storage.put_file(location, [b"n", b"ew"])
            return
        staged = storage.stage(
            location, "job", 2, [1, 2] if request.param == "known sizes" else None
        )
        staged.publish([staged.write_part(0, "a", [b"n"]), staged.write_part(1, "a", [b"ew"])])

    return publish


@contextmanager
def unprivileged():
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        yield
    finally:
        os.seteuid(user)


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_a_new_file_has_the_mode_of_the_umask(tmp_path, publish):
    umask = os.umask(0o027)
    try:
        publish(tmp_path / "out")
    finally:
        os.umask(umask)
    assert mode(tmp_path / "out") == 0o640


def test_replacing_follows_a_link_and_keeps_the_mode(tmp_path, publish):
    (real := tmp_path / "real").write_bytes(b"old")
    real.chmod(0o741)
    (tmp_path / "link").symlink_to("real")
    publish(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert (real.read_bytes(), mode(real)) == (b"new", 0o741)


@needs_root
def test_replacing_keeps_the_owner(tmp_path, publish):
    (out := tmp_path / "out").touch()
    os.chown(out, NOBODY, NOBODY)
    publish(out)
    assert (out.stat().st_uid, out.stat().st_gid) == (NOBODY, NOBODY)


def test_the_longest_name_can_be_written(tmp_path, publish):
    publish(out := tmp_path / ("n" * 255))
    assert out.read_bytes() == b"new"
    with pytest.raises(storage.AccessError, match="too long"):
        publish(f"{out}n")


def test_folders_pipes_and_read_only_files_are_not_replaced(publish):
    _ = Location.parse("/").store  # loaded while the source can still be read
    with unprivileged(), tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        (folder / "read-only").touch(0o444)
        (folder / "folder").mkdir()
        os.mkfifo(folder / "pipe")
        for kind in ("read-only", "folder", "pipe"):
            with pytest.raises(storage.AccessError, match=f"it is (a )?{kind}"):
                publish(folder / kind)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(storage.AccessError, match=f"no folder {tmp_path}/typo"):
        storage.check_writable(Location.parse(tmp_path / "typo/out"))


def test_an_output_too_big_for_the_disk_fails_at_once(tmp_path):
    with pytest.raises(StoreFullError, match=f"{tmp_path}/out: it needs 1.0 PiB"):
        storage.stage(Location.parse(tmp_path / "out"), "job", 1, [1 << 50])
    assert not os.listdir(tmp_path)


def test_scratch_is_private(tmp_path):
    folder = Location.parse(tmp_path)
    storage.make_private_folder(folder / "store")
    storage.write_file(folder / "file", [])
    staged = storage.stage(folder / "out", "job", 1, [1])
    paths = (tmp_path / "store", tmp_path / "file", staged.scratch.path)
    assert [mode(path) for path in paths] == [0o700, 0o600, 0o700]


@needs_root
def test_another_users_folder_is_refused(tmp_path):
    os.chown(tmp_path, NOBODY, NOBODY)
    with pytest.raises(storage.AccessError, match="another user"):
        storage.make_private_folder(Location.parse(tmp_path))


def test_a_change_in_place_is_noticed(tmp_path):
    (path := tmp_path / "in").write_bytes(b"abc")
    os.utime(path, ns=(0, 0))
    (source,) = storage.find_sources(path)
    path.write_bytes(b"xyz")
    with pytest.raises(InputError, match="changed"):
        source.read()


def test_parts_are_joined_where_the_kernel_will_not_copy(tmp_path, publish, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EXDEV, "refused")

    monkeypatch.setattr(os, "copy_file_range", refuse)
    publish(tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == b"new"


def test_thousands_of_buffers_survive_short_writes(tmp_path, monkeypatch):
    write = os.pwritev
    monkeypatch.setattr(os, "pwritev", lambda fd, views, at: write(fd, [b"".join(views)[:99]], at))
    buffers = [b"%d," % number for number in range(3000)]
    storage.write_file(Location.parse(tmp_path / "out"), buffers)
    assert (tmp_path / "out").read_bytes() == b"".join(buffers)


def test_streams_are_told_from_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(tmp_path / "empty", "w") as file:
        (tmp_path / "link").symlink_to(f"/dev/fd/{file.fileno()}")
        for name in (tmp_path / "pipe", tmp_path / "link", "/dev/null", "/proc/self/status"):
            assert storage.is_stream(Location.parse(name)), name
            storage.check_writable(Location.parse(name))
    for name in (tmp_path, tmp_path / "empty", tmp_path / "missing"):
        assert not storage.is_stream(Location.parse(name)), name
    with pytest.raises(InputError, match="pipe or a device"):
        storage.find_sources(tmp_path / "pipe")


@pytest.mark.parametrize("links", [{"a/up": ".."}, {"a/to-b": "../b", "b/to-a": "../a"}])
def test_links_that_loop_are_an_error(tmp_path, links):
    for name, target in links.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).symlink_to(target)
    with pytest.raises(InputError, match="link"):
        storage.find_sources(tmp_path)


def test_memory_and_space_are_known_before_a_folder_exists(tmp_path):
    assert storage.is_in_memory(Location.parse("/dev/shm/not/yet"))
    assert not storage.is_in_memory(Location.parse("/proc"))
    assert storage.free_space(Location.parse(tmp_path / "not/yet")) > 0


def test_a_file_is_on_the_disk_before_it_replaces_another(publish, tmp_path, monkeypatch):
    path, synced = tmp_path / "out", []
    path.write_bytes(b"old")

    def sync(descriptor):
        synced.append((os.fstat(descriptor).st_size, path.read_bytes()))

    monkeypatch.setattr("shuttle.system.sync", sync)
    publish(path)
    assert synced == [(len(b"new"), b"old")]
