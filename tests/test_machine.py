import os
import resource
import subprocess
import sys

import pytest
import torch

from uapforge import machine
from uapforge.core.runtime.devices import choose_device

GIB = 2**30
V1 = "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/"
CONTAINERS = {
    "version 2": ("0::/", {"memory.max": GIB, "cpu.max": "350000 100000"}),
    "a limit further up": (
        "0::/a/b",
        {"a/memory.max": GIB, "a/cpu.max": "300000 100000", "a/b/memory.max": "max", "a/b/cpu.max": "max 100000"},
    ),
    "version 1": (
        V1,
        {"memory/memory.limit_in_bytes": GIB, "cpu,cpuacct/cpu.cfs_quota_us": 30, "cpu,cpuacct/cpu.cfs_period_us": 10},
    ),
}


@pytest.fixture
def contained(tmp_path, monkeypatch):
    """On a host of 64 cores."""

    def contain(membership, files):
        for name, text in (files | {"cgroup": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "cgroup")
        monkeypatch.setattr(machine, "_HIERARCHY", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
        monkeypatch.setattr(os, "cpu_count", lambda: 64)

    return contain


@pytest.mark.parametrize("name", CONTAINERS)
def test_cores_and_memory_are_the_containers(contained, name):
    contained(*CONTAINERS[name])
    assert (machine.cores(), machine.memory_bytes()) == (3, GIB)


def test_without_limits_they_are_the_hosts(contained):
    unlimited = {"cpu,cpuacct/cpu.cfs_quota_us": -1, "cpu,cpuacct/cpu.cfs_period_us": 10}
    contained(V1, unlimited | {"memory/memory.limit_in_bytes": 2**63 - 4096})
    assert machine.cores() == 64 and machine.memory_bytes() == os.sysconf("SC_PHYS_PAGES") * resource.getpagesize()


def test_torch_gets_no_more_threads_than_the_quota(contained, monkeypatch):
    contained("0::/", {"cpu.max": "50000 100000"})
    monkeypatch.delenv("OMP_NUM_THREADS")
    torch.set_num_threads(2)
    choose_device("cpu")
    assert torch.get_num_threads() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="memory is bounded only on Linux")
@pytest.mark.parametrize(("wanted", "expected"), [(8 * GIB, 2 * GIB), (GIB, GIB)])
def test_the_memory_bound_stays_within_a_ulimit(wanted, expected):
    code = (
        f"import resource as r, uapforge.machine as m; m.limit_memory({wanted}); print(r.getrlimit(r.RLIMIT_DATA)[0])"
    )
    shell = ["sh", "-c", f'ulimit -d {2 * GIB // 1024} && exec "$@"', "sh", sys.executable, "-c", code]
    assert int(subprocess.check_output(shell)) == expected
