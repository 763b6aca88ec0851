"""The results of finished tasks, one file each."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from mechprobe.atomic import write_atomically
from mechprobe.runs.tasks import Arrays, Task, compute_digest

TOKEN_COUNT = "tokens"  # the array, beside a task's results, that holds how many distinct tokens it computed


@dataclass(frozen=True)
class Store:
    """A damaged file counts as missing. `identity` is that of the model of every role not in `role_identities`."""

    directory: Path
    identity: str
    role_identities: Mapping[str, str]

    def get_path(self, task: Task) -> Path:
        key = compute_digest([self.role_identities.get(task.role, self.identity), task.digest])
        return self.directory / f"{task.stage}-{key[:32]}.safetensors"

    def load_result(self, task: Task) -> Arrays | None:
        return load_arrays(self.get_path(task))

    def save_result(self, task: Task, arrays: Arrays) -> None:
        write_atomically(self.get_path(task), serialize_arrays(arrays))

    def __contains__(self, task: Task) -> bool:
        return self.load_result(task) is not None


def serialize_arrays(arrays: Arrays) -> bytes:
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    return save(arrays | {"checksum": _compute_checksums(arrays)})


def load_arrays(path: Path) -> Arrays | None:
    """Return what `serialize_arrays` stored at `path`, or None if the file is missing or damaged."""
    try:
        arrays = load(path.read_bytes())
    except (FileNotFoundError, SafetensorError, KeyError):
        return None
    return arrays if np.array_equal(arrays.pop("checksum", -1), _compute_checksums(arrays)) else None


def _compute_checksums(arrays: Arrays) -> NDArray[np.int64]:
    return np.array([zlib.crc32(arrays[name].tobytes()) for name in sorted(arrays)], np.int64)
