"""The device that a job runs on."""

import os
import platform

import torch

from uapforge import machine
from uapforge.errors import InputError


def choose_device(name: str = "auto") -> torch.device:
    """`auto` is CUDA where there is one. Also keeps torch's threads, which go by the host, within the cgroup."""
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > machine.cores():
        torch.set_num_threads(machine.cores())
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name.startswith("cuda") and not torch.backends.cuda.is_built():
        raise InputError(f"the device {name} cannot be used: torch {torch.__version__} was built without CUDA")
    try:
        torch.ones(1, device=name).add(1).item()  # a GPU may be found, and still be too old or new for this torch
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"the device {name} cannot be used: {str(error).strip().splitlines()[0]}") from error
    return torch.device(name)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}), threads: {torch.get_num_threads()}"


def has_fast_bfloat16(device: torch.device) -> bool:
    """Faster than float32. Emulation is slower, and so are the AVX-512 instructions of an Intel core without AMX."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    cpu = torch.cpu.get_capabilities()
    return bool(cpu.get("amx_bf16") or (cpu.get("avx512_bf16") and "Intel" not in cpu["cpu_name"]))


def prepare_memory() -> None:
    """Before a job."""
    torch.cuda.empty_cache()  # nothing else reuses the memory of earlier jobs' CUDA graphs
    # glibc keeps freed memory up to twice the largest block that it has freed, if that is under 32 MiB. Short of that,
    # it hands a pass's activations back to the kernel, and faulting them in again takes up to a third of the time.
    torch.empty(31 * 2**20, dtype=torch.uint8)
