"""Tasks: pure computations on a model, each stored under a hash of everything that decides its result."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Arrays = dict[str, NDArray[Any]]
type BatchSize = int | Callable[[Any], int] | None


def compute_digest(value: Any) -> str:
    """Return the SHA-256 of `value` as JSON. An object that JSON cannot hold supplies a `digest` attribute."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=lambda other: other.digest).encode()).hexdigest()


def derive_seed(*labels: Any) -> int:
    return int(compute_digest(labels)[:15], 16)


def create_rng(*labels: Any) -> np.random.Generator:
    """Return a generator that depends on `labels` alone, so that extending a study changes no earlier choice."""
    return np.random.default_rng(derive_seed(*labels))


def encode_json(value: Any) -> NDArray[np.uint8]:
    """Return a JSON value as an array, which a task can return."""
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def decode_json(array: NDArray[np.uint8]) -> Any:
    return json.loads(array.tobytes())


@dataclass(frozen=True)
class Computation:
    """`function(model, **inputs)` returns arrays and depends on nothing else.

    With `batch_size`, which may be a function of the model, it takes a list of inputs and returns a list.
    """

    function: Callable[..., Any]
    version: int
    batch_size: BatchSize = None

    def create_task(self, stage: str, role: str, **inputs: Any) -> Task:
        return Task(stage, role, self, inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle by name. The function's own name refers to this object, so pickle cannot find the function."""
        return _import_computation, (self.function.__module__, self.function.__name__)


def _import_computation(module: str, name: str) -> Computation:
    return getattr(__import__(module, fromlist=[name]), name)


def define_computation(*, version: int, batch_size: BatchSize = None) -> Callable[[Callable[..., Any]], Computation]:
    """Increase `version` whenever the function's results change, so that stored results are not taken for them."""
    return partial(Computation, version=version, batch_size=batch_size)


@dataclass(frozen=True, eq=False)
class Task:
    stage: str
    role: str  # of the model that computes it; the store adds that model's identity to the key
    computation: Computation
    inputs: Mapping[str, Any]

    @cached_property
    def digest(self) -> str:
        return compute_digest([self.computation.function.__name__, self.computation.version, self.inputs])


def group_batches(tasks: Iterable[Task], get_model: Callable[[str], Any]) -> Iterator[list[Task]]:
    for (computation, role), group in groupby(tasks, lambda task: (task.computation, task.role)):
        size = computation.batch_size
        size = size(get_model(role)) if callable(size) else size or 1
        while batch := list(islice(group, size)):
            yield batch


def run_batch(batch: Sequence[Task], model: Any) -> list[Arrays]:
    computation = batch[0].computation
    if computation.batch_size:
        return list(computation.function(model, [task.inputs for task in batch]))
    return [computation.function(model, **task.inputs) for task in batch]
