"""`mp.linear_probe`: at which layers two classes of prompts can be told apart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import torch
from plotly.graph_objects import Figure
from scipy.cluster.hierarchy import DisjointSet
from threadpoolctl import threadpool_limits
from torch import Tensor

from mechprobe import figures
from mechprobe.arrays import Ints, to_builtin
from mechprobe.engine import parse_site, to_cpu
from mechprobe.errors import MechprobeError
from mechprobe.figures.notebook import NotebookDisplay
from mechprobe.models.loaded import Layers
from mechprobe.progress import Task
from mechprobe.stats.probing import auc, auc_interval, held_out_scores, in_own_span, shuffled
from mechprobe.text.prompts import Encoded, Prompt, Span
from mechprobe.toolkit.contrast import Responses, read_classes
from mechprobe.toolkit.model import Model

_SHUFFLES = 3


@dataclass(frozen=True, eq=False, repr=False)
class Probing(NotebookDisplay):
    """`scores` is [prompt, layer]: held-out logits, for the positive prompts and then the negative ones."""

    scores: Tensor
    table: pd.DataFrame

    def to_frame(self) -> pd.DataFrame:
        """By layer: the held-out `auc` with its 95% interval, and `shuffled_auc`, the mean under meaningless labels."""
        return self.table

    def figure(self) -> Figure:
        """The AUC by layer, beside that of shuffled labels."""
        return figures.probing(self.table)

    def __repr__(self) -> str:
        best = self.table.loc[self.table.auc.idxmax()]
        return (
            f"Probing({len(self.scores)} prompts; the highest AUC is {best.auc:.2f}, first at layer {best.layer:.0f})"
        )

    def _list_display_tables(self) -> Mapping[str, pd.DataFrame]:
        return {"by layer": self.table}


def linear_probe(
    model: Model,
    positive: Sequence[Prompt],
    negative: Sequence[Prompt],
    *,
    groups: tuple[Sequence[Any], Sequence[Any]] | None = None,
    folds: int = 5,
    seed: int = 0,
    site: str = "resid_post",
    layers: Layers = None,
    at: Span | None = None,
    responses: Responses = None,
) -> Probing:
    """Cross-validate a logistic probe at each layer, on the activations that `contrast` would take.

    Two lists of one length are taken as pairs, and a pair shares a fold. So does a prompt that is repeated.

    Args:
        model: From `mp.load`.
        positive: The prompts of one class.
        negative: Those of the other.
        groups: A list of labels for each class. Prompts with one label share a fold.
        folds: How many.
        seed: Of the folds, the shuffled labels and the intervals.
        site: Where activations are taken.
        layers: By default all.
        at: As for `contrast`.
        responses: As for `contrast`.
    """
    site, layers = parse_site(site, layers)
    first, second, _ = read_classes(model, positive, negative, responses, site=site, layers=layers, at=at)
    states = torch.cat([first, second]).flatten(2).nan_to_num().double().numpy()  # NaN pads the narrower layers
    labels = np.arange(len(first) + len(second)) < len(first)
    members = _groups(model.encode(positive), model.encode(negative), groups)
    if (folds := min(folds, *(len(set(members[labels == side])) for side in (True, False)))) < 2:
        raise MechprobeError("A probe needs at least two folds, and so two different prompts or groups in each class.")
    rng = np.random.default_rng(seed)
    rows = []
    scores = []
    controls = [shuffled(labels, members, rng) for _ in range(_SHUFFLES)]
    with Task("probing", states.shape[1]) as task, threadpool_limits(1):  # the products are too small to share out
        for layer, x in zip(model.layers(site, layers), states.swapaxes(0, 1), strict=True):
            task.step()
            x = in_own_span(x - x[0])
            real, *others = (held_out_scores(x, classes, members, folds, seed) for classes in (labels, *controls))
            chance = np.mean(
                [auc(found[classes], found[~classes]) for found, classes in zip(others, controls, strict=True)]
            )
            rows.append(
                (layer, float(auc(real[labels], real[~labels])), *auc_interval(real, labels, members, rng), chance)
            )
            scores.append(real)
    table = pd.DataFrame(rows, columns=["layer", "auc", "ci_low", "ci_high", "shuffled_auc"])
    return Probing(to_cpu(np.transpose(scores), torch.float32), table)


def _groups(first: list[Encoded], second: list[Encoded], given: tuple[Sequence[Any], Sequence[Any]] | None) -> Ints:
    """A number for each prompt. Prompts that are linked in any way share one."""
    if given is None:
        given = range(len(first)), range(len(second)) if len(first) == len(second) else range(-len(second), 0)
    given = to_builtin(given)
    if [len(side) if isinstance(side, list) else None for side in given or ()] != [len(first), len(second)]:
        raise MechprobeError(
            f"groups must be two lists: {len(first)} labels for the positive prompts, and {len(second)} for the "
            "negative ones."
        )
    linked = DisjointSet()
    keys = [("prompt", prompt.ids.tobytes()) for prompt in first + second]
    for key, label in zip(keys, chain(*given), strict=True):
        linked.add(key)
        linked.add(("group", str(label)))
        linked.merge(key, ("group", str(label)))
    numbers: dict[Any, int] = {}
    return np.array([numbers.setdefault(linked[key], len(numbers)) for key in keys])
