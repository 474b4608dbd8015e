"""Linux's control groups, version 1 or 2, through which containers and services are given limits."""

from pathlib import Path, PurePosixPath


def read(path: Path) -> str:
    """A file of the kernel's. Which of them exist depends on the system, and a missing one reads as empty."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def folders(controller: str, root: Path) -> list[Path]:
    """Of this process's groups and all their parents: the limit of each one applies."""
    found = []
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            # A container has its own group mounted at the top, so there only the last parent exists.
            mount, group = root / "sys/fs/cgroup" / (controller if controllers else ""), PurePosixPath(name.lstrip("/"))
            found += [mount / folder for folder in (group, *group.parents)]
    return found
