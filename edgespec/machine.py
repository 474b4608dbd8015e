"""The cores and memory that this process may use."""

import os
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
