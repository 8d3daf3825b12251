import dask
import pytest
from distributed.cli import dask_scheduler, dask_worker

from shuttle.cli.dask_scripts import with_dashboard_address, with_host


def dashboard(command, flags):
    args = with_dashboard_address(command.main, flags.split(), 99)
    return command.main.make_context("dask", args).params["dashboard_address"]


@pytest.mark.parametrize(
    ("command", "flags", "expected"),
    [
        (dask_scheduler, "", ":99"),
        (dask_scheduler, "--host 127.0.0.1", "127.0.0.1:99"),
        (
            dask_scheduler,
            "--preload shuttle.plugin --store x --host tcp://10.0.0.2:8786",
            "10.0.0.2:99",
        ),
        (dask_scheduler, "--host tcp://[fd00::2]:8786", "127.0.0.1:99"),
        (dask_scheduler, "--host tls://10.0.0.2", "127.0.0.1:99"),
        (dask_scheduler, "--protocol tls", "127.0.0.1:99"),
        (dask_scheduler, f"--tls-ca-file {__file__}", "127.0.0.1:99"),
        (dask_scheduler, "--protocol tls --dashboard-address=:80", ":80"),
        (dask_worker, "tcp://scheduler:8786", ":99"),
        (dask_worker, "tls://scheduler:8786", "127.0.0.1:99"),
        (dask_worker, "zk://a:1,b:1/name --listen-address tcp://10.0.0.5:9000", "10.0.0.5:99"),
    ],
)
def test_a_dashboard_is_no_more_open_than_its_server(command, flags, expected):
    assert dashboard(command, flags) == expected


def test_tls_in_the_config_keeps_a_dashboard_on_loopback():
    with dask.config.set({"distributed.comm.require-encryption": True}):
        assert dashboard(dask_scheduler, "--host 10.0.0.2") == "127.0.0.1:99"


@pytest.mark.parametrize(
    ("flags", "host"),
    [
        ("tcp://127.0.0.1:8786", "127.0.0.1"),
        ("localhost:8786 --nthreads 2", "127.0.0.1"),
        ("tcp://127.0.0.1:8786 --host 10.0.0.5", "10.0.0.5"),
        ("tcp://127.0.0.1:8786 --interface eth0", None),
        ("tcp://scheduler:8786", None),
    ],
)
def test_the_worker_of_a_scheduler_on_loopback_stays_on_loopback(flags, host):
    args = with_host(dask_worker.main, flags.split())
    assert dask_worker.main.make_context("dask", args).params["host"] == host
