import psutil

from shuttle.shuffle.access import open_reader
from tests.shuffle.service import Service


def test_a_reader_that_outlasts_its_shuffle_leaves_no_segment_open(tmp_path):
    with Service([{}], store=str(tmp_path)) as service:
        shuffle = service.open(maps=1, partitions=1)
        service.write(shuffle)
        blocks = open_reader(service.workers[0], shuffle, 0).blocks()
        service.call("close", shuffle.id, delete=False)
        assert len(list(blocks)) == 3
        assert [file for file in psutil.Process().open_files() if str(tmp_path) in file.path] == []
