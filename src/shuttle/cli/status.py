"""`shuttle status`: the master, its workers and what they are doing."""

import click

from shuttle.cli.cluster_access import print_table, reach_master
from shuttle.cli.job_options import scheduler_option
from shuttle.cli.jobs import print_jobs
from shuttle.sizes import format_size


@click.command("status")
@scheduler_option
def command(scheduler: str | None) -> None:
    """Show a cluster's master, workers, shuffles and running jobs."""
    with reach_master(scheduler) as master:
        store, service = master.ask_sync("service")
        jobs = [job for job in master.ask_sync("jobs") if job.state == "running"]
        address = master.client.scheduler.address if master.client.scheduler else "-"
    print_table([("Master:", str(address)), ("Store:", store)])

    workers: list[tuple[str, ...]] = [("WORKER", "STATE", "WEIGHT", "GROUP", "PUSHED", "READ")]
    for worker in service.workers:
        state = f"excluded: {worker.exclusion}" if worker.exclusion else "healthy"
        group = "/".join(filter(None, (worker.datacenter, worker.cluster))) or "-"
        moved = (format_size(worker.counters.get(n, 0)) for n in ("bytes_pushed", "bytes_read"))
        workers.append((worker.address, state, f"{worker.weight:g}", group, *moved))
    click.echo()
    print_table(workers)

    if service.shuffles:
        shuffles = [
            (each.id, f"{each.committed}/{each.maps or '?'}", str(each.partitions or "?"))
            for each in service.shuffles
        ]
        click.echo()
        print_table([("SHUFFLE", "MAPS", "PARTITIONS"), *shuffles])
    if jobs:
        click.echo()
        print_jobs(jobs)
