import os
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch

from testbed.stack import eventually
from uapforge.core.runtime.shared_cores import sharing_cores


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs Linux")
def test_idle_threads_outnumber_the_cores_once_another_process_takes_the_jobs():
    cores, process, matrix = os.sched_getaffinity(0), psutil.Process(), torch.rand(300, 300)
    one = {min(cores)}

    def teams():
        return sum(thread.name.startswith("idle") for thread in threading.enumerate())

    torch.set_num_threads(2)
    expected, before = matrix @ matrix, process.num_threads()
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            with sharing_cores():
                for task in (rival.pid, 0):
                    os.sched_setaffinity(task, one)
                eventually(lambda: all(torch.equal(matrix @ matrix, expected) for _ in range(50)) and teams())
                eventually(lambda: process.num_threads() >= before + 2 * (len(cores) - 1))  # each with its second
            eventually(lambda: not teams())
        finally:
            rival.kill()
            os.sched_setaffinity(0, cores)
            torch.set_num_threads(1)
