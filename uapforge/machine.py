"""The cores and memory that this process may use: the machine's, within its cgroup and its resource limits."""

import contextlib
import math
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MEMBERSHIP, _HIERARCHY = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cores() -> int:
    """A quota of one and a half counts as one: the kernel pauses every thread of a process that passes it."""
    quotas = []
    for folder in _cgroups("cpu"):
        quota = _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        quotas += [math.floor(quota[0] / quota[1])] if quota else []
    visible = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, min([visible, *quotas]))


def memory_bytes() -> int:
    bounds = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroups("memory"):
        bounds += _numbers(folder, "memory.max") + _numbers(folder, "memory.limit_in_bytes")
    return min(bounds)


def limit_memory(most: int | None) -> None:
    """Past the bound an allocation fails with a message, where the kernel would kill some process.

    It is 80% of the memory without `most`, and never above a `ulimit -d` that is in force.
    """
    if sys.platform == "linux":
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        most = most or int(0.8 * memory_bytes())
        resource.setrlimit(resource.RLIMIT_DATA, (most if soft == resource.RLIM_INFINITY else min(most, soft), hard))


def _cgroups(controller: str) -> Iterator[Path]:
    """The process's own and all above it, in version 1 and 2. A container sees its own as the root."""
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = PurePosixPath(name.lstrip("/"))
                yield from (_HIERARCHY / controllers / path for path in (own, *own.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """Empty where a file is missing, or says `max` or -1."""
    try:
        words = [word for name in names for word in (folder / name).read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words] if all(word.isdecimal() for word in words) else []
