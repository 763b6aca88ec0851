"""One layer's attention patterns in a pass, computed only for the queries that are read or edited."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from mechprobe.arrays import Ints
from mechprobe.engine.devices import select_rows, upload
from mechprobe.engine.kernels.attention import Softmax, create_mask
from mechprobe.engine.prefix_tree import PrefixTree

_CHUNK_SIZE = 64


class PatternSource(Protocol):
    def compute_weights(self, rows: Ints) -> Tensor:
        """Return [row, head, key position]."""

    def sum_values(self, rows: Ints, weights: Tensor) -> Tensor:
        """Return [row, ..., head, d_head], for `weights` [row, ..., head, key position]."""


@dataclass(frozen=True)
class Patterns:
    """What a hook at the site `pattern` receives in place of a tensor."""

    source: PatternSource
    states: Tensor  # a row for each query, which is not finite where its pattern is not
    # The rows that an edit acts on, and a function of some of their patterns and of those rows' indices among them.
    edits: tuple[tuple[Ints, Callable[[Tensor, Ints], Tensor]], ...] = ()

    def compute_rows(self, rows: Ints) -> Tensor:
        """Return [row, head, key position] in float32, after any edits."""
        weights = self.source.compute_weights(rows).float()
        for edited_rows, change in self.edits:
            if len(selected := np.flatnonzero(np.isin(rows, edited_rows))):
                changed = change(select_rows(weights, selected), np.searchsorted(edited_rows, rows[selected]))
                weights = weights.index_copy(0, upload(selected, weights.device), changed)
        return weights

    def add_edit(self, rows: Ints, change: Callable[[Tensor, Ints], Tensor]) -> Patterns:
        return replace(self, edits=(*self.edits, (rows, change)))

    def list_edited_rows(self) -> Ints:
        return np.unique(np.concatenate([np.arange(0), *(rows for rows, _ in self.edits)]))


def split_rows(rows: Ints) -> list[Ints]:
    """Return chunks whose patterns take memory in proportion to the sequence's length."""
    return [rows[start : start + _CHUNK_SIZE] for start in range(0, len(rows), _CHUNK_SIZE)]


@dataclass(frozen=True)
class DenseSource:
    """The plain path's whole pattern [pos, head, key position]. `get_values` returns [pos, kv_head, d_head]."""

    weights: Tensor
    get_values: Callable[[], Tensor]

    def compute_weights(self, rows: Ints) -> Tensor:
        return select_rows(self.weights, rows)

    def sum_values(self, rows: Ints, weights: Tensor) -> Tensor:
        return _sum_grouped_values(weights, self.get_values())


@dataclass(frozen=True)
class TreeSource:
    """A packed pass. `get_keys` and `get_values` return [node, kv_head, d_head] for nodes among `key_nodes`."""

    tree: PrefixTree
    query_nodes: Ints
    key_nodes: Ints
    queries: Tensor  # [kv_head, pos, group, d_head]
    get_keys: Callable[[Ints], Tensor]
    get_values: Callable[[Ints], Tensor]
    softmax: Softmax
    window: int | None

    def compute_weights(self, rows: Ints) -> Tensor:
        nodes, is_visible = self._select_keys(rows)
        queries = self.queries.index_select(1, upload(rows, self.queries.device))
        scores = torch.einsum("hqgd,khd->hqgk", queries, self.get_keys(nodes))
        by_node = rearrange(
            self.softmax.compute_pattern(scores, create_mask(is_visible, scores)), "h q g k -> q (h g) k"
        )
        by_position = by_node.new_zeros(*by_node.shape[:2], int(self.tree.depth.max()) + 1)
        return by_position.index_add_(2, upload(self.tree.depth[nodes], scores.device), by_node)

    def sum_values(self, rows: Ints, weights: Tensor) -> Tensor:
        nodes, is_visible = self._select_keys(rows)
        is_visible = is_visible.reshape(len(rows), *[1] * (weights.ndim - 2), -1)
        by_node = weights.index_select(-1, upload(self.tree.depth[nodes], weights.device))
        values = self.get_values(nodes).nan_to_num(0, 0, 0)  # so that they cannot reach another sequence
        return _sum_grouped_values(by_node * is_visible, values)

    def _select_keys(self, rows: Ints) -> tuple[Ints, Tensor]:
        nodes = self.tree.select_ancestors(self.key_nodes, self.query_nodes[rows])
        return nodes, self.tree.compute_visibility(self.query_nodes[rows], nodes, self.window, self.queries.device)


def _sum_grouped_values(weights: Tensor, values: Tensor) -> Tensor:
    grouped = weights.unflatten(-2, (values.shape[1], -1))
    return torch.einsum("...hgk,khd->...hgd", grouped, values.to(weights.dtype)).flatten(-3, -2)
