"""Gradients with respect to activations. Only the nodes that depend on those activations are differentiated."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mechprobe.arrays import Bools, Ints
from mechprobe.engine.backends import plain
from mechprobe.engine.backends.packed import KeyValueCache
from mechprobe.engine.devices import upload
from mechprobe.engine.engine import Engine
from mechprobe.engine.job import ActivationCache, Edit, Job, Observer, Path
from mechprobe.engine.kernels.attention import Softmax, compute_attention, create_mask
from mechprobe.engine.prefix_tree import PrefixTree
from mechprobe.engine.self_test import are_rows_close

_TILE_SIZE = 128


class Perturbation(NamedTuple):
    """A zero that was added to some nodes' activations. Its gradient is theirs."""

    site: str
    layer: int
    nodes: Ints
    activations: Tensor
    zero: Tensor


@dataclass(frozen=True)
class Perturber:
    """Its edits take one argument: the node."""

    sites: Mapping[str, Sequence[int]]
    perturbations: list[Perturbation] = field(default_factory=list)

    def create_edits(self) -> list[Edit]:
        return [Edit(site, layers, partial(self._add_zero, site), 1) for site, layers in self.sites.items()]

    def _add_zero(self, site: str, x: Tensor, layer: int, nodes: Ints) -> Tensor:
        torch.set_grad_enabled(True)  # no earlier layer needs a graph; `run_differentiable` restores the mode
        self.perturbations.append(Perturbation(site, layer, nodes, x.detach(), torch.zeros_like(x, requires_grad=True)))
        return x + self.perturbations[-1].zero


@dataclass(frozen=True)
class _SubtreeObserver:
    """An observer of a tree, on a subtree. Without `observer`, it only makes passes reach `layers`."""

    site: str
    layers: Sequence[int]
    observer: Observer | None
    original_nodes: Ints

    @property
    def nodes(self) -> Ints | None:
        return None if self.observer else np.arange(0)

    def create_callback(self, nodes: Ints) -> Callable[[Any, int], None] | None:
        return self.observer.create_callback(self.original_nodes[nodes]) if self.observer else None

    def reset(self) -> None:
        if self.observer:
            self.observer.reset()


def run_differentiable(
    engine: Engine,
    tree: PrefixTree,
    job: Job,
    is_perturbed: Bools,
    path: Path,
    caches: Sequence[Observer],
    on_pass: Callable[[], None],
) -> None:
    """Run `job`, and call `on_pass` after each pass that has a graph. The engine must be active.

    `caches` observe the sequences that have no perturbed node. `job`'s observers see at least all the nodes that
    depend on a perturbed one.
    """
    if path == "plain":
        for start in np.flatnonzero(tree.depth == 0):
            nodes = np.arange(start, tree.end[start])
            own_job = job if is_perturbed[nodes].any() else Job(job.edits, caches)
            with torch.no_grad():
                hooks = own_job.build_hooks(nodes, tree.rows[nodes])
                plain.run_sequence(engine.hooked, engine.sites, tree.rows[nodes, 0], hooks)
                engine.token_count += len(nodes)
                if own_job is job:
                    on_pass()
        return
    is_live = np.maximum.accumulate(np.where(is_perturbed, tree.end, 0)) > np.arange(len(tree))
    live, constant = np.flatnonzero(is_live), np.flatnonzero(~is_live)
    kv_cache = KeyValueCache.create(subtree := tree.select_nodes(constant))
    last_layer = max([job.get_last_layer(engine.shape.n_layers), *(max(edit.layers) for edit in job.edits)])
    if len(constant):
        observers = [_SubtreeObserver(cache.site, cache.layers, cache, constant) for cache in caches]
        observers.append(_SubtreeObserver("resid_post", [last_layer], None, constant))
        engine.run(subtree, Job(job.edits, observers), "packed", kv_cache=kv_cache)
    if len(live):
        backend = engine.create_packed_backend(job.list_sites())
        attention = _DifferentiableAttention(tree, live, constant, kv_cache, backend.clone.windows)
        with torch.no_grad():
            hooks, output_rows = job.build_hooks(live, tree.rows[live]), job.find_output_rows(live, last_layer)
            backend.run_pass(tree.rows[live, 0], tree.depth[live], attention, hooks, output_rows=output_rows)
            engine.token_count += len(live)
            on_pass()


class _DifferentiableAttention:
    """With several tiles, each is computed again in the backward pass, so that no masks or gathered keys are held."""

    def __init__(
        self, tree: PrefixTree, live: Ints, constant: Ints, kv_cache: KeyValueCache, windows: list[int | None]
    ) -> None:
        self.tree, self.kv_cache, self.windows = tree, kv_cache, windows
        self.queries = [live[start : start + _TILE_SIZE] for start in range(0, len(live), _TILE_SIZE)]
        self.keys = [tree.select_ancestors(np.arange(len(tree)), queries) for queries in self.queries]
        self.needed = np.flatnonzero(np.isin(constant, np.concatenate(self.keys)))  # as nodes of `kv_cache`
        self.columns = np.zeros(len(tree), int)
        self.columns[np.concatenate([constant[self.needed], live])] = np.arange(len(self.needed) + len(live))

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, softmax: Softmax) -> Tensor:
        if len(self.needed):
            k, v = (
                torch.cat([cache.get_activations(layer, self.needed).transpose(0, 1), own], 1)
                for cache, own in zip(self.kv_cache, (k, v), strict=True)
            )
        if len(self.queries) == 1:
            return self._attend_tile(0, self.windows[layer], softmax, q, k, v)
        outputs = []
        for tile, queries in enumerate(q.split(_TILE_SIZE, 1)):
            attend_tile = partial(self._attend_tile, tile, self.windows[layer], softmax)
            outputs.append(checkpoint(attend_tile, queries, k, v, use_reentrant=False, preserve_rng_state=False))
        return torch.cat(outputs, 1)

    def _attend_tile(self, tile: int, window: int | None, softmax: Softmax, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        columns = upload(self.columns[self.keys[tile]], q.device)
        mask = create_mask(self.tree.compute_visibility(self.queries[tile], self.keys[tile], window, q.device), q)
        return compute_attention(q, k.index_select(1, columns), v.index_select(1, columns), mask, softmax)


def select_gradient_path(engine: Engine, sites: set[str]) -> Path:
    """Return `packed` if a self-test gives the plain path's gradients there."""
    if engine.find_unpackable_reason(sites) or engine.run_self_test(
        "packed gradients", partial(_check_packed_gradients, engine)
    ):
        return "plain"
    return "packed"


def _check_packed_gradients(engine: Engine) -> bool:
    rows = np.zeros((6, 3), np.int32)
    rows[:, 0] = np.random.default_rng(0).integers(engine.shape.d_vocab, size=len(rows))
    rows[3:, 1] = 1
    tree, last_layer = PrefixTree.build([rows], [(0, rows[:0])]), engine.shape.n_layers - 1

    def compute_gradient(path: Path) -> Sequence[Tensor]:
        perturber, states = (
            Perturber({"resid_pre": [last_layer]}),
            ActivationCache("resid_post", [last_layer], len(tree)),
        )
        gradients: list[Tensor] = []

        def run_backward() -> None:
            total = states.values[last_layer][3:].square().sum()
            gradients.extend(torch.autograd.grad(total, perturber.perturbations[0].zero))

        with engine.activate():
            run_differentiable(
                engine, tree, Job(perturber.create_edits(), [states]), rows[:, 1] > 0, path, (), run_backward
            )
        return gradients

    return are_rows_close(compute_gradient("packed"), compute_gradient("plain"))
