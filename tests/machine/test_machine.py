"""Threads and memory on machines that are described by their /sys and /proc."""

import os
import subprocess
import sys

import psutil
import pytest

from edgespec.machine import cpu, memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these are Linux's files")
V1, V2 = "4:memory:/box/job\n2:cpu,cpuacct:/box/job\n0::/\n", "0::/box/job\n"


def each_cpu(name, values):
    return {f"sys/devices/system/cpu/cpu{number}/{name}": value for number, value in enumerate(values)}


def groups(listing, files):
    return {"proc/self/cgroup": listing} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}


def describe(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


BIG_LITTLE = each_cpu("cpu_capacity", [414] * 4 + [1024] * 4)
PAIRED = each_cpu("topology/thread_siblings_list", ["0,4", "1,5", "2,6", "3,7"] * 2)
HYBRID = each_cpu("topology/thread_siblings_list", ["0-1", "0-1", "2-3", "2-3", 4, 5, 6, 7])


@pytest.mark.parametrize(
    ("files", "allowed", "threads"),
    [
        ({}, range(8), 8),
        (BIG_LITTLE, range(8), 4),
        (BIG_LITTLE, [0, 1, 2, 4], 4),
        (BIG_LITTLE, [0, 4], 1),
        (each_cpu("cpu_capacity", [485] * 4 + [1024] * 2), range(6), 6),
        (BIG_LITTLE, [0, 1, 2], 3),
        (each_cpu("cpu_capacity", [380] * 4 + [870] * 3 + [1024]), range(8), 4),
        (each_cpu("cpufreq/cpuinfo_max_freq", [4_700_000] * 7 + [5_000_000]), range(8), 8),
        (PAIRED, range(8), 4),
        (PAIRED, [0, 4], 1),
        (PAIRED, [0, 1], 2),
        (HYBRID | {"sys/devices/cpu_atom/cpus": "4-7"}, range(8), 2),
        (HYBRID | {"sys/devices/cpu_atom/cpus": "4-7"}, [5, 6, 7], 3),
        (groups(V2, {"box/job/cpu.max": "max 100000", "box/cpu.max": "250000 100000"}), range(8), 2),
        (groups(V2, {"cpu.max": "50000 100000"}), range(8), 1),
        (groups(V1, {"cpu/cpu.cfs_quota_us": 300000, "cpu/cpu.cfs_period_us": 100000}), range(8), 3),
        (groups(V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}), range(8), 8),
    ],
)
def test_threads_follow_the_fast_cores_that_may_be_used(tmp_path, monkeypatch, files, allowed, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    assert cpu.usable_cores(describe(tmp_path, files)) == threads


def test_taskset_is_followed():
    program = [sys.executable, "-c", "from edgespec.machine import cpu; print(cpu.usable_cores())"]
    assert subprocess.check_output(["taskset", "-c", str(min(os.sched_getaffinity(0))), *program]) == b"1\n"


@pytest.mark.parametrize(
    "files",
    [
        groups(V2, {"box/job/memory.max": "max", "box/memory.max": 9000, "box/memory.current": 5000})
        | groups(V2, {"box/memory.stat": "anon 2000\nactive_file 1000\ninactive_file 2000"}),
        groups(V2, {"memory.max": 9000, "memory.high": 8000, "memory.current": 1000}),
        groups(V1, {"memory/box/job/memory.limit_in_bytes": 9000, "memory/box/job/memory.usage_in_bytes": 5000})
        | groups(V1, {"memory/box/job/memory.stat": "inactive_file 1\ntotal_inactive_file 3000"}),
    ],
)
def test_memory_is_what_a_group_has_left_with_its_cached_files(tmp_path, files):
    assert memory.available(describe(tmp_path, files)) == 7000


def test_memory_without_limits_is_the_machines(tmp_path):
    assert memory.available(tmp_path) == pytest.approx(psutil.virtual_memory().available, rel=0.2)
