"""`shuttle cp` beside s5cmd, rclone and the AWS CLI, on real servers on loopback.

Peers are taken from PATH: `pip install s5cmd awscli`, and Debian's `rclone`. They check nothing
on the way down, as `shuttle --no-verify`; on the way up, every tool has the server check an MD5.

    python -m benchmarks cp --cases '^S3 to disk' --tools 'shuttle|s5cmd|rclone'
"""

import getpass
import os
import random
import shutil
import sys
import uuid
from contextlib import ExitStack

import xxhash

from benchmarks.measure import FIGURES, RATIO, SHUTTLE, cells, fastest, print_header, print_row
from shuttle import storage
from shuttle.sizes import GIB, KIB, MIB, format_size
from shuttle.storage import Location
from shuttle.storage.store import in_parallel
from tests.servers import hdfs_server, s3_server
from tests.support.clusters import ProcessCluster
from tests.support.links import Link

PEERS = ["s5cmd", "rclone", "aws"]
TOOLS = ["shuttle", "shuttle --no-verify", *PEERS]
# Where from, where to, and which data.
CASES = {
    "disk to S3": ("disk", "s3", "large"),
    "S3 to disk": ("s3", "disk", "large"),
    "S3 to S3": ("s3", "s3", "large"),
    "disk to HDFS": ("disk", "hdfs", "large"),
    "HDFS to disk": ("hdfs", "disk", "large"),
    "S3 to HDFS": ("s3", "hdfs", "large"),
    "HDFS to S3": ("hdfs", "s3", "large"),
    "small files, disk to S3": ("disk", "s3", "small"),
    "small files, S3 to disk": ("s3", "disk", "small"),
    "20 ms, one file, disk to S3": ("disk", "s3", "large"),
    "20 ms, one file, S3 to disk": ("s3", "disk", "large"),
    "20 ms, many files, disk to S3": ("disk", "s3", "many"),
    "20 ms, many files, S3 to disk": ("s3", "disk", "many"),
}
FAR, ROUND_TRIP = "20 ms", 0.02
LINKS = "capped links"
LINK_RATE = 32 * MIB  # low enough that two cores can fill four of them
FILES, SMALL_SIZE = {"small": 5000, "many": 20_000}, 16 * KIB
AWS_CONFIG = "[default]\ns3 =\n  max_concurrent_requests = 16\n  multipart_chunksize = 16MB\n"
RCLONE_FLAGS = [
    *("--config=/dev/null", "--no-check-dest", "--transfers=64", "--multi-thread-streams=8"),
    *("--s3-upload-concurrency=8", "--s3-chunk-size=16M", "--s3-disable-checksum"),
    *("--s3-no-check-bucket", "--s3-no-head", "--use-server-modtime"),
]


def command(tool, source, target, is_folder):
    """None where a tool cannot do the copy, or would do it just as another."""
    if tool.startswith("shuttle"):
        is_download = source.scheme == "s3" and target.scheme != "s3"
        flags = tool.split()[1:]
        return [SHUTTLE, "cp", *flags, source, target] if is_download or not flags else None
    if tool == "rclone":
        remotes = {"file": "{1}", "s3": "s3:{0}{1}", "hdfs": "hdfs:{1}"}
        names = [remotes[each.scheme].format(each.host, each.path) for each in (source, target)]
        return ["rclone", "copyto", *RCLONE_FLAGS, *names]
    if "hdfs" in (source.scheme, target.scheme):
        return None
    if tool == "aws":
        return ["aws", "s3", "cp", "--quiet", *["--recursive"] * is_folder, source, target]
    names = [f"{source}/*", f"{target}/"] if is_folder else [source, target]
    return ["s5cmd", "--log=error", "--numworkers=64", "cp", "-c", 8, "-p", 16, *names]


def reaching(endpoint):
    """The variables by which each tool finds S3."""
    names = ("AWS_ENDPOINT_URL", "S3_ENDPOINT_URL", "RCLONE_CONFIG_S3_ENDPOINT")
    return dict.fromkeys(names, endpoint)


def run(bench):
    tools = [tool for tool in TOOLS if bench.tools.search(tool)]
    for missing in [tool for tool in tools if tool in PEERS and not shutil.which(tool)]:
        print(f"{missing} is not on PATH, so it is left out.\n")
        tools.remove(missing)
    cases = {name: case for name, case in CASES.items() if bench.cases.search(name)}
    with ExitStack() as stack:
        s3, roots = start_stores(bench, stack, any("hdfs" in case for case in cases.values()))
        if cases:
            print_header(FIGURES, *tools, RATIO, "the same, --no-verify")
        for name, (origin, goal, kind) in cases.items():
            source, target = roots[origin] / kind, roots[goal] / "copy"
            expected = provide(source, bench.size)
            lines = {tool: command(tool, source, target, kind in FILES) for tool in tools}
            with ExitStack() as far:
                env = None
                if name.startswith(FAR):
                    env = reaching(far.enter_context(Link(s3.endpoint, round_trip=ROUND_TRIP)).url)
                timings = measure(bench, lines, target, expected, env)
            ratios = [ratio(timings, PEERS, ours) for ours in TOOLS[:2]]
            print_row(name, *cells(timings, tools), *ratios)
        if bench.cases.search(LINKS):
            remove(roots["s3"] / "large")
            run_on_links(bench, s3, roots, tools)


def start_stores(bench, stack, with_hdfs):
    """The S3 server, and a new folder in each store. The environment leads only to these."""
    name = f"benchmark-{uuid.uuid4().hex}"
    s3 = stack.enter_context(s3_server(capacity=3 * bench.size + 2 * GIB))
    s3.client().create_bucket(Bucket=name)
    for variable in [each for each in os.environ if each.startswith(("AWS_", "RCLONE_"))]:
        del os.environ[variable]
    os.environ.update(s3.environment | reaching(s3.endpoint))
    remote = {"TYPE": "s3", "PROVIDER": "Ceph", "ACCESS_KEY_ID": s3.key}
    remote["SECRET_ACCESS_KEY"] = s3.secret
    os.environ.update({f"RCLONE_CONFIG_S3_{key}": value for key, value in remote.items()})
    (bench.folder / "aws-config").write_text(AWS_CONFIG)
    roots = {"disk": Location.parse(bench.folder / name), "s3": Location.parse(f"s3://{name}")}
    if with_hdfs:
        hdfs = stack.enter_context(hdfs_server())
        roots["hdfs"] = Location.parse(f"{hdfs.url}/tmp/{name}")
        remote = {"TYPE": "hdfs", "NAMENODE": roots["hdfs"].host, "USERNAME": getpass.getuser()}
        os.environ.update({f"RCLONE_CONFIG_HDFS_{key}": value for key, value in remote.items()})
        os.environ["HADOOP_CONF_DIR"] = hdfs.config_folder
    for root in roots.values():
        storage.make_folder(root)
        stack.callback(storage.remove_tree, root)
    return s3, roots


def run_on_links(bench, s3, roots, tools):
    """One file from S3, where each worker and the peer has a link of its own."""
    size, source, target = min(bench.size, GIB), roots["s3"] / "large", roots["disk"] / "copy"
    expected, timings = provide(source, size), {}
    with ExitStack() as stack:
        links = [stack.enter_context(Link(s3.endpoint, LINK_RATE)) for _ in range(4)]
        # Every peer can fill such a link, so one speaks for all.
        peer = next((tool for tool in tools if tool in PEERS), None)
        if peer:
            line = command(peer, source, target, False)
            timings |= measure(bench, {peer: line}, target, expected, reaching(links[0].url))
        store = bench.folder / "store"
        store.mkdir(exist_ok=True)
        cluster = stack.enter_context(ProcessCluster("--store", store, workers=0, threads=2))
        line = [SHUTTLE, "cp", source, target, "--scheduler", cluster.address]
        for count, link in enumerate(links, 1):
            cluster.add_workers(
                env={"DASK_SHUTTLE__STORAGE__S3_ADDRESSES": f"{s3.endpoint}={link.url}"}
            )
            if count in (1, 4):
                timings |= measure(bench, {f"shuttle on {count}": line}, target, expected)
        peak = max(peak_memory(worker.pid) for worker in cluster.workers)
    print(f"\n{format_size(size)} from S3, over links of {format_size(LINK_RATE)}/s\n")
    print_header("tool", "time, client's CPU time and memory", "time ÷ four workers'")
    for tool in timings:
        print_row(tool, *cells(timings, [tool]), ratio(timings, [tool], "shuttle on 4"))
    print(f"\nThe largest worker took {peak / 1e6:,.0f} MB.")


def measure(bench, lines, target, expected, env=None):
    """The timing of each tool that has a command line."""

    def check(tool):
        if digest(target) != expected:
            sys.exit(f"the copy differs from its source: {lines[tool]}")

    # Only for the AWS CLI: a config file would make the others look for a profile.
    own = {"aws": ["env", f"AWS_CONFIG_FILE={bench.folder / 'aws-config'}"]}
    lines = {tool: [*own.get(tool, ()), *line] for tool, line in lines.items() if line}
    timings = bench.alternate(lines, lambda _: remove(target), check, env=env)
    remove(target)
    return timings


def provide(source, size):
    """Make the data at `source` unless it is there, and give its digest."""
    noise = random.Random(0).randbytes
    if storage.file_info(source) is None and source.name in FILES:
        files = enumerate(
            noise(SMALL_SIZE) for _ in range(min(FILES[source.name], size // SMALL_SIZE))
        )
        in_parallel(
            lambda file: storage.put_file(source / f"{file[0] % 50}/{file[0]}", [file[1]]), files
        )
    elif storage.file_info(source) is None:
        part, block = storage.limits(source).usual_part, noise(MIB)
        sizes = [min(part, size - start) for start in range(0, size, part)]
        staged = storage.stage(source, "benchmark", len(sizes), sizes)
        parts = ((noise(61) + block * (length // MIB + 1))[:length] for length in sizes)
        staged.publish(staged.write_part(index, "a", [data]) for index, data in enumerate(parts))
    return digest(source)


def digest(location):
    hashed = xxhash.xxh3_128()
    for file in storage.find_sources(location):
        hashed.update(file.relative.encode())
        for buffer in file.buffers(0, file.size):
            hashed.update(buffer)
    return hashed.hexdigest()


def remove(location):
    storage.remove_tree(location)
    storage.remove_file(location)


def peak_memory(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) * KIB for line in status if line.startswith("VmHWM"))


def ratio(timings, others, ours):
    over, under = fastest(timings, others), fastest(timings, [ours])
    return f"{over / under:.2f}" if over and under else ""
