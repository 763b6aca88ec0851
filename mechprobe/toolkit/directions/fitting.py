"""Fitting a direction from two classes of activations."""

from typing import Literal, get_args

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechprobe.engine import to_cpu
from mechprobe.errors import MechprobeError
from mechprobe.toolkit.directions.direction import Direction

Method = Literal["mean", "logistic", "pca"]


def fit_direction(
    positive: Float[Tensor, "positive layer d_model"],
    negative: Float[Tensor, "negative layer d_model"],
    *,
    method: Method = "mean",
) -> Direction:
    """Fit a direction as `contrast` does, on activations that you already have.

    Args:
        positive: `[prompt, layer, d_model]` of the class that will project to +1.
        negative: Likewise for -1.
        method: `mean`, `logistic`, or `pca` on paired differences.
    """
    positive, negative = (to_cpu(side, torch.float64).detach() for side in (positive, negative))
    if (
        positive.ndim != 3
        or positive.shape[1:] != negative.shape[1:]
        or not (positive.sum() + negative.sum()).isfinite()
    ):
        raise MechprobeError("Give both classes as finite activations of shape [prompt, layer, d_model].")
    difference = positive.mean(0) - negative.mean(0)
    origin = (positive.mean(0) + negative.mean(0)) / 2
    if method == "mean":
        return Direction(difference, origin)
    if method == "pca":
        if len(positive) != len(negative):
            raise MechprobeError(f"PCA needs pairs, and there are {len(positive)} and {len(negative)} prompts.")
        # Not centred: centring the differences would remove the very thing that they share.
        axes = torch.linalg.svd((positive - negative).transpose(0, 1), full_matrices=False).Vh[:, 0]
    elif method == "logistic":
        axes = torch.stack([_logistic_axis(positive[:, i], negative[:, i]) for i in range(len(difference))])
    else:
        raise MechprobeError(f"method must be one of {', '.join(get_args(Method))}, not {method!r}.")
    axes = torch.nn.functional.normalize(axes, dim=-1)
    return Direction(axes * (axes * difference).sum(-1, keepdim=True), origin, method=method)


def _logistic_axis(positive: Tensor, negative: Tensor) -> Tensor:
    from sklearn.linear_model import LogisticRegression

    x = torch.cat([positive, negative]).numpy()
    x = x - x.mean(0)
    classifier = LogisticRegression(class_weight="balanced", max_iter=1000, tol=1e-8)
    return torch.from_numpy(classifier.fit(x / (x.std() or 1), np.arange(len(x)) < len(positive)).coef_[0])
