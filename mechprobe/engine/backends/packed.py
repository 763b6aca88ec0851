"""The packed path: a tree runs as passes of consecutive nodes, with no padding and no token twice.

Attention takes a pass one tile of nodes at a time. Each layer keeps keys and values on a stack: first the
ancestors of the tile's first node, at their depths, and then the tile. In depth-first order that is all a
tile can see, so the cached prefix is never copied and memory does not grow with the tree.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mechprobe.arrays import Ints
from mechprobe.engine.backends.module_clone import Attention, Entry, ModuleClone
from mechprobe.engine.config import EngineConfig
from mechprobe.engine.devices import download, select_rows, upload
from mechprobe.engine.job import LOGITS, PATTERN, ActivationCache, Hooks, Job, OutputRows
from mechprobe.engine.kernels.attention import KEY_ALIGNMENT, Softmax, attend_guarded, compute_attention, create_mask
from mechprobe.engine.kernels.matmul import Matmul
from mechprobe.engine.kernels.modules import use_matmul
from mechprobe.engine.kernels.patterns import Patterns, TreeSource, split_rows
from mechprobe.engine.prefix_tree import PrefixTree
from mechprobe.engine.unembedding import Unembedding
from mechprobe.progress import Task


class NonFiniteAttentionError(Exception):
    """Attention computed a value that is not finite, which masks do not keep from other sequences."""


class KeyValueCache(NamedTuple):
    """The keys and values of every node of a tree, for later runs to branch from."""

    keys: ActivationCache
    values: ActivationCache

    @classmethod
    def create(cls, tree: PrefixTree) -> KeyValueCache:
        return cls(ActivationCache("keys", (), len(tree)), ActivationCache("values", (), len(tree)))


@dataclass(frozen=True)
class Resume:
    """Compute only the live nodes, from a residual hook on. The rest is as at `baseline_nodes` in an earlier tree."""

    is_live: Ints  # [node], zero or one
    baseline_nodes: Ints  # [node]
    kv_cache: KeyValueCache
    states: ActivationCache
    layer: int | None  # None recomputes the live nodes from the embedding

    def get_entry(self, nodes: Ints) -> Entry | None:
        if self.layer is None:
            return None
        return Entry(self.states.site, self.layer, self.states.get_activations(self.layer, self.baseline_nodes[nodes]))


@dataclass(frozen=True)
class PackedBackend:
    clone: ModuleClone
    config: EngineConfig
    matmul: Matmul
    unembedding: Unembedding
    is_guarded: bool = False  # slower, and confines a value that is not finite to its own sequence

    def run(
        self,
        tree: PrefixTree,
        job: Job,
        task: Task,
        *,
        kv_cache: KeyValueCache | None = None,
        resume: Resume | None = None,
    ) -> int:
        """Return the number of tokens computed."""
        live = np.flatnonzero(resume.is_live) if resume else np.arange(len(tree))
        passes = np.array_split(live, -(-len(live) // self.config.pass_size))
        bounds = [0, *(int(nodes[0]) for nodes in passes[1:]), len(tree)]
        last_layer = job.get_last_layer(len(self.clone.windows))
        stacks: dict[tuple[int, str], Tensor] = {}
        for nodes, (start, stop) in zip(passes, pairwise(bounds), strict=True):
            task.step(len(nodes) / len(live))
            hooks = job.build_hooks(nodes, tree.rows[nodes])
            hooks.setdefault(("resid_post", last_layer), lambda x: x)  # later passes need keys and values this deep
            tiles = _build_tiles(tree, nodes, range(start, stop), self.config)
            attention = _TreeAttention(self, stacks, tiles, nodes, range(start, stop), kv_cache, resume, hooks)
            entry, output_rows = resume.get_entry(nodes) if resume else None, job.find_output_rows(nodes, last_layer)
            self.run_pass(tree.rows[nodes, 0], tree.depth[nodes], attention, hooks, entry, output_rows)
            if not self.is_guarded and attention.has_non_finite_output():
                raise NonFiniteAttentionError
        return len(live)

    def run_pass(
        self,
        tokens: Ints,
        positions: Ints,
        attention: Attention,
        hooks: Hooks,
        entry: Entry | None = None,
        output_rows: OutputRows | None = None,
    ) -> None:
        with use_matmul(self.matmul):
            states = self.clone.run(tokens, positions, attention, hooks, entry, output_rows)
        if states is not None:
            hooks[LOGITS, 0](self.unembedding.create_logits(states, is_normalized=True))


class _Tile:
    def __init__(self, tree: PrefixTree, span: range, previous_start: int, pass_start: int, nodes: Ints, rows: slice):
        """`span` has this tile's nodes. Its queries are `rows` of the pass's `nodes`."""
        ancestors = tree.get_path(span.start)[:-1] if span.start < len(tree) else np.arange(0)
        self.tree, self.queries, self.rows = tree, nodes[rows], rows
        self.keys = np.concatenate([ancestors, span]).astype(int)
        self.width = -(-len(self.keys) // KEY_ALIGNMENT) * KEY_ALIGNMENT  # so that kernels see few shapes
        self._kept_count = int(np.searchsorted(ancestors, previous_start))  # these are on the stack already
        self._pushed_rows = self.keys[self._kept_count :] - pass_start
        self._upload_pushed_rows = cache(partial(upload, self._pushed_rows))
        self._masks: dict[tuple[int | None, torch.device], Tensor] = {}

    def push_rows(self, stack: Tensor, x: Tensor) -> None:
        """Make `stack` hold this tile's keys or values. `x` has those of the whole pass."""
        if not len(rows := self._pushed_rows):
            return
        is_consecutive = rows[-1] - rows[0] == len(rows) - 1
        pushed = (
            x[:, rows[0] : rows[-1] + 1] if is_consecutive else x.index_select(1, self._upload_pushed_rows(x.device))
        )
        stack[:, self._kept_count : len(self.keys)] = pushed

    def get_mask(self, window: int | None, like: Tensor) -> Tensor:
        if (window, like.device) not in self._masks:
            is_visible = self.tree.compute_visibility(self.queries, self.keys, window, like.device)
            self._masks[window, like.device] = create_mask(is_visible, like, self.width)
        return self._masks[window, like.device]


def _build_tiles(tree: PrefixTree, nodes: Ints, span: range, config: EngineConfig) -> list[_Tile]:
    """The last tile has no queries: it prepares the stacks for the next pass."""
    tile_bounds = [0]
    while tile_bounds[-1] < len(nodes):
        # A tile of half its shallowest node's depth has at most half as many masked scores as visible ones.
        min_depth = int(tree.depth[nodes[tile_bounds[-1] : tile_bounds[-1] + config.max_tile_size]].min())
        size = max(config.tile_size, min(config.max_tile_size, min_depth // 2 // config.tile_size * config.tile_size))
        tile_bounds.append(min(tile_bounds[-1] + size, len(nodes)))
    edges = [span.start, *(int(nodes[row]) for row in tile_bounds[1:-1]), span.stop, span.stop]
    rows = [slice(*bounds) for bounds in pairwise([*tile_bounds, len(nodes)])]
    return [
        _Tile(tree, range(edges[index], edges[index + 1]), edges[max(0, index - 1)], span.start, nodes, own_rows)
        for index, own_rows in enumerate(rows)
    ]


@dataclass(frozen=True)
class _TreeAttention:
    backend: PackedBackend
    stacks: dict[tuple[int, str], Tensor]
    tiles: list[_Tile]
    nodes: Ints
    span: range
    kv_cache: KeyValueCache | None
    resume: Resume | None
    hooks: Hooks
    output_sums: list[Tensor] = field(default_factory=list)  # by layer; downloaded once, at the end of the pass

    def has_non_finite_output(self) -> bool:
        return bool(self.output_sums) and not torch.stack(download(self.output_sums)).isfinite().all()

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, softmax: Softmax) -> Tensor:
        span_tensors = self._extend_to_span(layer, "keys", k), self._extend_to_span(layer, "values", v)
        stacks = [self._get_stack(layer, kind, x) for kind, x in zip(KeyValueCache._fields, span_tensors, strict=True)]
        output = v.new_empty(q.shape[1], q.shape[0], q.shape[2], v.shape[-1]).transpose(0, 1)
        uses_onednn = self.backend.matmul.uses_onednn(q, stacks[0][0])
        attention = attend_guarded if self.backend.is_guarded else partial(compute_attention, uses_onednn=uses_onednn)
        hook = self.hooks.get((PATTERN, layer))
        patterns: Any = hook and hook(self._create_patterns(layer, q, span_tensors, stacks, softmax))
        for tile in self.tiles:
            for stack, x in zip(stacks, span_tensors, strict=True):
                tile.push_rows(stack, x)
            if len(tile.queries):
                keys, values = (stack[:, : tile.width] for stack in stacks)
                mask = tile.get_mask(self.backend.clone.windows[layer], q)
                output[:, tile.rows] = attention(q[:, tile.rows], keys, values, mask, softmax)
        for rows in split_rows(patterns.list_edited_rows()) if patterns else ():
            edited = patterns.source.sum_values(rows, patterns.compute_rows(rows)).unflatten(1, (len(q), -1))
            output[:, upload(rows, output.device)] = edited.transpose(0, 1).to(output.dtype)
        self.output_sums.append(output.sum())
        return output

    def _create_patterns(
        self, layer: int, q: Tensor, span_tensors: Sequence[Tensor], stacks: Sequence[Tensor], softmax: Softmax
    ) -> Patterns:
        """Call this before the tiles overwrite the stacks. With a `kv_cache`, the result holds no keys of its own."""
        tree = self.tiles[0].tree
        ancestors = tree.get_path(self.span.start)[:-1]
        key_nodes = np.concatenate([ancestors, self.span]).astype(int)
        if self.kv_cache:
            get_keys, get_values = (partial(activations.get_activations, layer) for activations in self.kv_cache)
        else:
            get_keys, get_values = (
                partial(_select_nodes, torch.cat([stack[:, : len(ancestors)], x], 1).transpose(0, 1), key_nodes)
                for stack, x in zip(stacks, span_tensors, strict=True)
            )
        window = self.backend.clone.windows[layer]
        source = TreeSource(tree, self.nodes, key_nodes, q, get_keys, get_values, softmax, window)
        return Patterns(source, q.transpose(0, 1))

    def _extend_to_span(self, layer: int, kind: str, computed: Tensor) -> Tensor:
        """Return keys or values for every node of `span`, whether computed now or by the run that is resumed."""
        if self.kv_cache:
            getattr(self.kv_cache, kind).store_activations(computed.transpose(0, 1), layer, self.nodes)
        if not self.resume:
            return computed
        cached = getattr(self.resume.kv_cache, kind).get_activations(
            layer, self.resume.baseline_nodes[self.span.start : self.span.stop]
        )
        cached[upload(self.nodes - self.span.start, cached.device)] = computed.transpose(0, 1)
        return cached.transpose(0, 1)

    def _get_stack(self, layer: int, kind: str, like: Tensor) -> Tensor:
        previous = self.stacks.get((layer, kind))
        width = max(tile.width for tile in self.tiles)
        if previous is None or previous.shape[1] < width:
            # Zeros, since masked slots still enter the matmuls and must be finite.
            self.stacks[layer, kind] = like.new_zeros(like.shape[0], width, like.shape[2])
            if previous is not None:
                self.stacks[layer, kind][:, : previous.shape[1]] = previous
        return self.stacks[layer, kind]


def _select_nodes(x: Tensor, all_nodes: Ints, nodes: Ints) -> Tensor:
    return select_rows(x, np.searchsorted(all_nodes, nodes))
