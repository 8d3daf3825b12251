"""Folders that can really fill up, and damage to the segments in them."""

import os
import subprocess
from contextlib import contextmanager, suppress

_SIZE = 24 << 20


@contextmanager
def small_disk(folder):
    """An empty folder: a small file system of its own, where this user may mount one."""
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", f"size={_SIZE},mode=700", "shuttle-drill", folder]
    with suppress(FileNotFoundError):
        subprocess.run(mount, capture_output=True)
    try:
        (folder / "files").mkdir()
        yield folder / "files"
    finally:
        if folder.is_mount():
            subprocess.run(["umount", "--lazy", folder], check=True)


def fill(files):
    """Use up the disk of `files`. Gives the file that does, or None if it has no disk to itself."""
    if not files.parent.is_mount():
        return None
    ballast = files.parent / "ballast"
    with open(ballast, "ab", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(1 << 20))
    return ballast


def damage(how, stores, dice):
    """Flip a bit of, truncate or delete a few segments. Gives whether there were any."""
    segments = [
        os.path.join(folder, name)
        for store in stores
        for folder, _, names in os.walk(store)
        for name in names
        if name.endswith(".seg")
    ]
    hit = False
    for path in dice.sample(sorted(segments), min(len(segments), dice.choice([1, 2, 8]))):
        with suppress(FileNotFoundError), open(path, "r+b", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            # The header and the index are a small part of the file, and deserve their share.
            place = dice.randrange(max(min(size, dice.choice([40, 400, size, size])), 1))
            if how == "delete":
                os.unlink(path)
            elif how == "truncate":
                file.truncate(place)
            elif byte := os.pread(file.fileno(), 1, place):
                os.pwrite(file.fileno(), bytes([byte[0] ^ 1 << dice.randrange(8)]), place)
            hit = True
    return hit
