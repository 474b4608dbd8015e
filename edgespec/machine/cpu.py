"""Which CPU this is, and how many threads are worth running on it.

The threads of a pass wait for each other many times. One that sits on a slow core, shares a core, or is put to sleep
by a quota holds up all the others.
"""

import os
import platform
import subprocess
import sys
from pathlib import Path

import psutil

from edgespec.machine.cgroup import folders, read

ROOT = Path("/")
FAST_ENOUGH = 0.6  # of the fastest core's frequency, where the kernel gives no capacities
WORTH_MORE_THREADS = 1.1  # the gain that slower cores must promise


def usable_cores(root: Path = ROOT) -> int:
    return max(1, min(fast_cores(root), int(quota(root) or sys.maxsize)))


def fast_cores(root: Path = ROOT) -> int:
    """The fast physical cores among those that the process is allowed on."""
    if not hasattr(os, "sched_getaffinity"):
        return int(sysctl("hw.perflevel0.physicalcpu") or psutil.cpu_count(logical=False) or 1)
    allowed = os.sched_getaffinity(0)
    efficient = parse_cpu_list(read(root / "sys/devices/cpu_atom/cpus"))  # of Intel's hybrid processors
    speeds, has_capacities = {}, False
    for number in allowed - efficient or allowed:
        folder = root / f"sys/devices/system/cpu/cpu{number}"
        core = read(folder / "topology/thread_siblings_list") or number
        has_capacities |= bool(capacity := read(folder / "cpu_capacity"))
        speeds[core] = int(capacity or read(folder / "cpufreq/cpuinfo_max_freq") or 1)
    if has_capacities:
        return best_count(sorted(speeds.values(), reverse=True))
    return sum(speed >= FAST_ENOUGH * max(speeds.values()) for speed in speeds.values())


def best_count(capacities: list[int]) -> int:
    """Of cores, the fastest first. A pass goes at the pace of its slowest thread."""
    best = 0
    for count in (len(capacities) - capacities[::-1].index(capacity) for capacity in dict.fromkeys(capacities)):
        if count * capacities[count - 1] >= WORTH_MORE_THREADS * best * capacities[best - 1]:
            best = count
    return best


def quota(root: Path = ROOT) -> float | None:
    """How many cores' worth of time the process may take, if that is limited."""
    quotas = []
    for folder in folders("cpu", root):
        words = read(folder / "cpu.max").split() or [read(folder / f"cpu.cfs_{n}_us") for n in ("quota", "period")]
        if words[0].isdecimal():
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def parse_cpu_list(text: str) -> set[int]:
    """Such as 0-3,8."""
    spans = (span.split("-") for span in text.split(",") if span)
    return {number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)}


def sysctl(name: str) -> str:
    if platform.system() != "Darwin":
        return ""
    return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True).stdout.strip()


def name() -> str:
    # A Raspberry Pi names its board, as "Model", and not its processor.
    fields = (line.partition(":") for line in read(ROOT / "proc/cpuinfo").splitlines())
    names = [value.strip() for key, _, value in fields if key.strip() in ("model name", "Model")]
    return names[-1] if names else sysctl("machdep.cpu.brand_string") or platform.processor() or platform.machine()


def identity() -> tuple[str, ...]:
    """Tells machines apart, where they share a home folder."""
    lines = read(ROOT / "proc/cpuinfo").splitlines()
    models = {line for line in lines if line.startswith(("model", "cpu family", "CPU part"))}
    return (platform.node(), platform.machine(), *sorted(models))
