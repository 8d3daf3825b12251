import pytest

from shuttle.sizes import MIB
from shuttle.system import available_memory, cpu_count, memory_budget

V2 = {
    "proc/self/cgroup": "0::/slice/job\n",
    "sys/fs/cgroup/slice/job/memory.max": "max\n",
    "sys/fs/cgroup/slice/memory.max": f"{10 * MIB}\n",
    "sys/fs/cgroup/slice/memory.current": f"{7 * MIB}\n",
    "sys/fs/cgroup/slice/memory.stat": f"anon 1\nactive_file {MIB}\ninactive_file {2 * MIB}\n",
}
V1_IN_A_CONTAINER = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{10 * MIB}\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{5 * MIB}\n",
    "sys/fs/cgroup/memory/memory.stat": f"total_inactive_file {MIB}\n",
}


@pytest.mark.parametrize("files", [V2, V1_IN_A_CONTAINER])
def test_a_cgroups_limit_counts_less_what_it_cannot_reclaim(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_memory(tmp_path) == 6 * MIB


def test_without_cgroups_the_machines_memory_counts(tmp_path):
    assert available_memory(tmp_path) > 10 * MIB


def test_a_given_budget_is_kept_unless_nothing_could_run_in_it():
    assert memory_budget("256M") == 256 * MIB
    assert memory_budget(1) == 4 * MIB


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/pod/job", {"pod/cpu.max": "50000 100000\n", "pod/job/cpu.max": "max 100000\n"}, 1),
        ("0::/", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/cpu.cfs_quota_us": "300000\n"}, 3),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, 64),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, membership, files, quota):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    files = {"cpu,cpuacct/cpu.cfs_period_us": "100000\n", **files}
    for name, text in {"../../../proc/self/cgroup": membership, **files}.items():
        (file := (tmp_path / "sys/fs/cgroup" / name).resolve()).parent.mkdir(
            parents=True, exist_ok=True
        )
        file.write_text(text)
    assert cpu_count(tmp_path) == quota
