"""Summing a readout's values as passes stream by."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from mechprobe.arrays import Ints
from mechprobe.engine import LOGITS, PATTERN, PrefixTree, download, select_rows, to_cpu
from mechprobe.errors import MechprobeError
from mechprobe.toolkit.readouts.request import Resolved, require_result_memory
from mechprobe.toolkit.readouts.terms import Points

_HELD_BYTES = 2**25  # of values that wait to be summed, so that an accelerator is synchronised once for all


class _Taken(NamedTuple):
    layer: int
    points: Points
    values: Tensor
    totals: Tensor  # of what the readout was given at each row of the pass, to show what is not finite
    rows: Ints  # of the points


class Collector:
    """Sums are taken on the CPU, where `index_add_` is deterministic and there is float64."""

    def __init__(self, resolved: Resolved, points: Points, nodes: Ints, n_slots: int) -> None:
        """`nodes` has the node of each point."""
        self.readout, self.site, self.layers = resolved.readout, resolved.readout.site, resolved.layers
        order = np.argsort(nodes, kind="stable")
        self.nodes = nodes[order]
        self.points = points[order]
        self.n_slots = n_slots
        self.reset()

    @classmethod
    def of_tree(cls, resolved: Resolved, points: Points, tree: PrefixTree, n_slots: int) -> Self:
        return cls(resolved, points, tree.find_ancestors(tree.leaves[points.sequence], points.position), n_slots)

    def reset(self) -> None:
        self._sums: dict[int, Tensor] = {}
        self._broken: set[int] = set()
        self._waiting: list[_Taken] = []

    @property
    def sums(self) -> dict[int, Tensor]:
        """By layer: [slot, *value]."""
        self._settle()
        return self._sums

    @property
    def broken(self) -> set[int]:
        """Prompts that read activations which are not finite."""
        self._settle()
        return self._broken

    def stacked(self) -> Tensor:
        """[slot, layer, *value]. Where layers differ in width, the narrower ones are padded with NaN."""
        shape = [max(sizes) for sizes in zip(*(sums.shape for sums in self.sums.values()), strict=True)]
        return torch.stack([pad_to_shape(self.sums.pop(layer), shape) for layer in self.layers], 1)

    def create_callback(self, nodes: Ints) -> Callable[[Any, int], None] | None:
        between = np.arange(*np.searchsorted(self.nodes, [nodes[0], nodes[-1] + 1]))
        rows = np.searchsorted(nodes, self.nodes[between])
        is_here = nodes[rows] == self.nodes[between]
        if not is_here.any():
            return None
        points = self.points[between[is_here]]
        rows = rows[is_here]
        if self.readout.pools_layers:
            return self._pooling(points, rows)
        return lambda x, layer: self._hold(layer, points, self.readout.take(x, layer, rows, points), x, rows)

    def _pooling(self, points: Points, rows: Ints) -> Callable[[Tensor, int], None]:
        states = dict[int, Tensor]()
        unique, inverse = np.unique(rows, return_inverse=True)

        def see(x: Tensor, layer: int) -> None:
            states[layer] = select_rows(x, unique)
            if layer == max(self.layers):
                pooled = torch.stack([state.to(x.device) for state in states.values()])
                for state_layer, values in zip(states, self.readout.take(pooled, layer, inverse, points), strict=True):
                    self._hold(state_layer, points, values, states[state_layer], inverse)

        return see

    def _hold(self, layer: int, points: Points, values: Tensor, x: Any, rows: Ints) -> None:
        """A readout may give NaN of its own accord, or hide one, so this keeps a trace of what it was given."""
        if self.readout.scores_tokens:
            totals = values.detach()
            rows = np.arange(len(rows))
        else:
            given = (x.states if self.site in (LOGITS, PATTERN) else x).detach()
            totals = given.reshape(len(given), -1).sum(1, dtype=torch.float32)
        self._waiting.append(_Taken(layer, points, values, totals, rows))
        if len(self._waiting) * (values.nbytes + totals.nbytes) > _HELD_BYTES:
            self._settle()

    def _settle(self) -> None:
        waiting, self._waiting = self._waiting, []
        fetched = iter(download([tensor for taken in waiting for tensor in (taken.values, taken.totals)]))
        may_be_masked = self.site == LOGITS or self.site.endswith("hook_attn_scores")  # and so hold -inf
        for taken in waiting:
            values = next(fetched)
            totals = next(fetched).detach().numpy()[taken.rows]
            self._broken.update(
                taken.points.prompt[np.isnan(totals) if may_be_masked else ~np.isfinite(totals)].tolist()
            )
            add_weighted(self._sums_for(taken.layer, values), taken.points, values)

    def _sums_for(self, layer: int, values: Tensor) -> Tensor:
        if not self._sums:
            require_result_memory(2 * 4 * self.n_slots * len(self.layers) * values[0].numel())
        if layer not in self._sums:
            dtype = torch.float64 if values.ndim == 1 else torch.float32
            self._sums[layer] = values.new_zeros(self.n_slots, *values.shape[1:], dtype=dtype)
        if values.shape[1:] != self._sums[layer].shape[1:]:
            raise MechprobeError(
                f"The shape of {self.site} differs between prompts. Reduce it in a readout of your own."
            )
        return self._sums[layer]


def pad_to_shape(values: Tensor, shape: Sequence[int]) -> Tensor:
    """Return `values` with NaN appended along each axis that is shorter than in `shape`."""
    padding = [
        amount for size, target in zip(values.shape[::-1], shape[::-1], strict=True) for amount in (0, target - size)
    ]
    return torch.nn.functional.pad(values, padding, value=torch.nan) if any(padding) else values


def add_weighted(sums: Tensor, points: Points, values: Tensor) -> None:
    weight = to_cpu(points.weight, sums.dtype).view(-1, *[1] * (values.ndim - 1))
    sums.index_add_(0, to_cpu(points.slot), values.to(sums.dtype) * weight)
