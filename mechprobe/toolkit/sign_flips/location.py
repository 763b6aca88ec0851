"""Where a projected gap changes sign, and how much of that is the state's change and how much the vector's."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from mechprobe.arrays import Floats
from mechprobe.stats.bands import Stretch, find_zero_crossing
from mechprobe.stats.intervals import Estimate
from mechprobe.tidy import tidy

type EstimateMean = Callable[[Floats], Estimate]  # over the first axis, which is the pair

_INTERVAL = ("", "_ci_low", "_ci_high")
FLIP_COLUMNS = [
    *("zero_crossing_layer", "first_significant_layer", "last_significant_layer_before", "gap", "ci_low", "ci_high"),
    "cause",
    *(f"{part}_part{suffix}" for part in ("state", "vector") for suffix in _INTERVAL),
    *("auc_before", "auc_after"),
]


def split_change(cross: Floats, before: int, after: int) -> dict[str, Floats]:
    """Split the change in the raw projection from layer `before` to `after` into Δh·ū and h̄·Δu, for each pair.

    `cross` is [pair, layer of the state h, layer of the unit vector u], and a bar is the mean of the two layers.
    """
    (old_on_old, old_on_new), (new_on_old, new_on_new) = cross[:, [before, after]][..., [before, after]].transpose(
        1, 2, 0
    )
    return {
        "state": (new_on_old + new_on_new - old_on_old - old_on_new) / 2,
        "vector": (old_on_new + new_on_new - old_on_old - new_on_old) / 2,
    }


def describe_flips(
    curve: Estimate, stretches: Sequence[Stretch], cross: Floats, aucs: Floats, estimate_mean: EstimateMean
) -> pd.DataFrame:
    """Return a row for each two neighbouring stretches. `curve` is the gap by layer."""
    rows = []
    for earlier, later in pairwise(stretches):
        before, after = earlier.layers[-1], later.layers[0]
        crossing = find_zero_crossing(curve.mean, later)
        parts = {name: estimate_mean(values) for name, values in split_change(cross, before, after).items()}
        cause = "state" if later.sign * (parts["state"].mean - parts["vector"].mean) >= 0 else "vector"
        gap = [float(column[after]) for column in curve.columns().values()]
        intervals = [value for part in parts.values() for value in part.row().values()]
        rows.append((crossing, after, before, *gap, cause, *intervals, aucs[before], aucs[after]))
    return pd.DataFrame(rows, columns=FLIP_COLUMNS)


def split_steps(cross: Floats, outputs: Mapping[str, Floats], estimate_mean: EstimateMean) -> pd.DataFrame:
    """Split each layer's step in the raw projection into attn·ū + mlp·ū + h̄·Δu.

    `outputs` has each block output's gap as `cross` has the state's. What is `unexplained` is zero where a block adds
    just those to the residual stream.
    """
    layers = np.arange(1, cross.shape[-1])
    parts = {name: (own[:, layers, layers] + own[:, layers, layers - 1]) / 2 for name, own in outputs.items()}
    parts["vector"] = np.column_stack([split_change(cross, layer - 1, layer)["vector"] for layer in layers.tolist()])
    step = np.diff(np.diagonal(cross, axis1=1, axis2=2))
    parts |= {"unexplained": step - sum(parts.values()), "step": step}
    estimate = estimate_mean(np.stack(list(parts.values()), -1))
    return tidy({"layer": layers.tolist(), "component": list(parts)}, **estimate.columns())
