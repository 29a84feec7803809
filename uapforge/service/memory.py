"""Bounds the memory of a process that opens users' files."""

import os
import resource
import sys

from uapforge.settings import Settings


def limit_memory(settings: Settings) -> None:
    """Past the bound an allocation fails with a message, where the kernel would kill some process."""
    if sys.platform == "linux":
        most = settings.job_memory_bytes or int(0.8 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        resource.setrlimit(resource.RLIMIT_DATA, (most, resource.getrlimit(resource.RLIMIT_DATA)[1]))
