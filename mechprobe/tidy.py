"""Arrays with named axes as tidy tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

Axes = dict[str, Sequence[Any] | None]  # axis name to its labels; None counts from zero


def tidy(axes: Axes, **columns: ArrayLike) -> pd.DataFrame:
    """One row for each cell of arrays that share a shape: a column for each axis, then one for each array."""
    shape = np.shape(next(iter(columns.values())))
    labels = [range(size) if given is None else given for size, given in zip(shape, axes.values(), strict=True)]
    cells = pd.MultiIndex.from_product(labels, names=list(axes)).to_frame(index=False) if axes else pd.DataFrame()
    return cells.assign(**{name: np.ravel(values) for name, values in columns.items()})
