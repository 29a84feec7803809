"""Lets OpenMP's threads sleep while other processes need the cores, and spin while none does.

They spin as they wait for one another. On cores of their own that is a quarter faster than sleeping. On shared cores
each spins for a thread that is not running, and two jobs take many times as long as one. GNU OpenMP reads its
settings only once, but it does stop spinning whenever it has more threads than cores, idle ones included. So idle
threads are the switch. The number of threads at work stays the same, and with it every bit of the result.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

_LOOK_SECONDS = 0.1
_CROWDED_FROM = 0.1
"""The share of the time that the computing thread has waited for a core."""
_CALM_LOOKS = 5


@contextlib.contextmanager
def sharing_cores() -> Iterator[None]:
    """Does nothing where the kernel does not tell how long a thread has waited, as outside Linux."""
    statistics, done = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat"), threading.Event()
    watcher = threading.Thread(target=_watch, args=(statistics, done), daemon=True)
    if torch.get_num_threads() == 1 or not statistics.exists():
        yield
        return
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()  # a thread that is within torch as Python exits would abort the process


def _watch(statistics: Path, done: threading.Event) -> None:
    def is_crowded() -> bool:
        before = int(statistics.read_text().split()[1])
        return not done.wait(_LOOK_SECONDS) and (
            int(statistics.read_text().split()[1]) - before > _CROWDED_FROM * _LOOK_SECONDS * 1e9
        )

    with contextlib.suppress(OSError):  # the computing thread has ended
        while not done.is_set():
            if is_crowded():
                with _idle_threads():
                    while any(is_crowded() for _ in range(_CALM_LOOKS)):
                        pass


@contextlib.contextmanager
def _idle_threads() -> Iterator[None]:
    """Enough to outnumber the cores. A thread that has run a parallel operation keeps its OpenMP team until it ends."""
    released = threading.Event()

    def keep_a_team() -> None:
        torch.ones(2**17)
        released.wait()

    teams = (len(os.sched_getaffinity(0)) - 1) // (torch.get_num_threads() - 1)
    with ThreadPoolExecutor(max(1, teams), "idle") as threads:
        for _ in range(teams):
            threads.submit(keep_a_team)
        try:
            yield
        finally:
            released.set()
