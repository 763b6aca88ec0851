"""The free memory of a device, and refusing work that would exceed it."""

import re
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from mechprobe.engine.devices import CPU
from mechprobe.errors import MechprobeError

GIB = 2**30
_MIN_CHECKED_BYTES = 2**26  # querying the system takes longer than a small read
_PROC_CGROUP, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controller field of /proc/self/cgroup (v2, then v1): the files of the limit and the usage, and the prefix of
# the keys in memory.stat that include child groups.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_OUT_OF_MEMORY = re.compile(
    r"out of memory|allocate memory|ALLOC_FAILED|ALLOCATION_FAILED|Insufficient Memory|Invalid buffer size", re.I
)


def get_free_bytes(device: torch.device) -> int:
    """Return what this process can still allocate on `device`."""
    if hasattr(backend := torch.get_device_module(device), "mem_get_info"):  # the CPU and MPS use the host's memory
        return backend.mem_get_info(device)[0] + backend.memory_reserved(device) - backend.memory_allocated(device)
    return max(0, min([int(psutil.virtual_memory().available), *_iterate_cgroup_free_bytes()]))


def _iterate_cgroup_free_bytes() -> Iterator[int]:
    """psutil does not see the limits of a container or a Slurm job, which any ancestor of the cgroup may set."""
    for line in _PROC_CGROUP.read_text().splitlines() if _PROC_CGROUP.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_name, usage_name, prefix = _CGROUP_FILES[controller]
        for group in (Path(name), *Path(name).parents):
            directory = _CGROUP_ROOT / controller / group.relative_to("/")
            try:
                limit, usage = (int((directory / file_name).read_text()) for file_name in (limit_name, usage_name))
                statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # the group is not mounted here, or its limit is "max"
                continue
            reclaimable = sum(int(statistics.get(prefix + key, 0)) for key in ("active_file", "inactive_file"))
            yield limit - usage + reclaimable


def require_free_memory(byte_count: int, subject: str, remedy: str, device: torch.device = CPU) -> None:
    if byte_count > _MIN_CHECKED_BYTES and byte_count > (free_bytes := get_free_bytes(device)):
        raise MechprobeError(
            f"{subject} needs {byte_count / GIB:,.1f} GiB, and {device} has {free_bytes / GIB:.1f} GiB free. {remedy}"
        )


def is_out_of_memory(error: BaseException) -> bool:
    """cuBLAS, cuDNN, MPS and the CPU allocator raise a plain RuntimeError."""
    if isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)):
        return True
    is_cause = error.__cause__ is not None and is_out_of_memory(error.__cause__)
    return is_cause or isinstance(error, torch.OutOfMemoryError | MemoryError)
