"""Names for the kinds of array that modules pass to each other."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Bools = NDArray[np.bool_]
type Ints = NDArray[np.integer[Any]]
type Floats = NDArray[np.floating[Any]]


def as_floats(values: Any) -> Floats:
    """Float64 on the host, from an array, a list or a tensor on any device."""
    return np.asarray(values.detach().cpu().double() if hasattr(values, "detach") else values, dtype=float)


def to_builtin(values: Any) -> Any:
    """Return an array, a tensor, a pandas object or a NumPy scalar as nested lists and Python scalars."""
    values = values.to_numpy() if hasattr(values, "columns") else values
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping):
        return [value if type(value) in (int, str) else to_builtin(value) for value in values]
    return values
