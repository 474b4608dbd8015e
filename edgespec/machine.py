"""The cores and memory that this process may use."""

import os
import platform
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def available_memory() -> int:
    """Bytes that can still be allocated without swapping, within a container's limit."""
    available: int = psutil.virtual_memory().available
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        if (CGROUP / name).exists() and (limit := (CGROUP / name).read_text().strip()).isdigit():
            available = min(available, int(limit) - psutil.Process().memory_info().rss)
    return available


def identity() -> tuple[str, ...]:
    """Tells machines apart, where they share a home folder."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = {line for line in lines if line.startswith(("model", "cpu family", "CPU part"))}
    return (platform.node(), platform.machine(), *sorted(models))
