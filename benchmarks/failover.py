"""How long after its master's death a job is running again, with the default settings."""

import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measure import print_header, print_row
from shuttle.session.cluster import ClusterChoice
from tests.jobs import plans
from tests.servers import UnavailableError, zookeeper_server
from tests.support.clusters import PATIENCE, Process
from tests.support.elected import ElectedCluster

FAULTS = {"master killed": Process.kill, "master stopped": Process.pause}


def run(bench):
    try:
        with zookeeper_server() as zookeeper:
            print_header("Fault", "Until a standby runs the job")
            for name, fault in FAULTS.items():
                times = [_take_over(zookeeper, bench.folder, fault) for _ in range(bench.repeat)]
                print_row(name, f"{statistics.median(times):.1f} s")
    except UnavailableError as error:
        print(f"No failover figures, as there is no ZooKeeper: {error}")


def _take_over(zookeeper, parent, fault):
    """Seconds from `fault` until the task that it interrupted begins again on a worker."""
    with (
        tempfile.TemporaryDirectory(dir=parent) as folder,
        ThreadPoolExecutor(1) as pool,
        ElectedCluster(zookeeper, Path(folder, "store"), "--speculation", "false") as cluster,
    ):
        schedulers = [cluster.add_scheduler() for _ in range(2)]
        workers = [cluster.add_worker() for _ in range(2)]
        for scheduler in schedulers:
            scheduler.expect("Standing by")
        for worker in workers:
            worker.expect("Registered to")
        plan = plans.Transpose(plans.Stagehand(Path(folder)))
        plan.hand.hold("reduce", 0)
        job = pool.submit(plans.run, plan, ClusterChoice(scheduler=cluster.url))
        plan.hand.wait_for("reduce", 0)
        master = cluster.master()
        started = time.perf_counter()
        fault(master)
        plan.hand.wait_for("reduce", 0, attempts=2)
        seconds = time.perf_counter() - started
        plan.hand.let_go()
        assert job.result(PATIENCE)[0] == plan.expected
        assert set(plan.hand.runs("map").values()) == {1}
    return seconds
