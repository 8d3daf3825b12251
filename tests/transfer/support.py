"""Files to copy, and what a store holds afterwards."""

import random

from shuttle import storage
from shuttle.storage import Location


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def fill(url, files):
    for name, data in files.items():
        storage.put_file(Location.parse(url) / name, [data])
    return str(url)


def contents(url):
    """Every file below `url` by its path there, unfinished ones too."""
    found, folders = {}, [Location.parse(url)]
    start = len(folders[0].path.rstrip("/")) + 1
    for folder in folders:
        for child in folder.store.children(folder):
            if child.is_folder:
                assert not storage.is_scratch(child.location.name), child.location
                folders.append(child.location)
            else:
                found[child.location.path[start:]] = storage.read_file(child.location)
    return found


def open_uploads(s3_server, s3_url):
    listed = s3_server.client().list_multipart_uploads(Bucket=s3_url.removeprefix("s3://"))
    return [upload["Key"] for upload in listed.get("Uploads", [])]
