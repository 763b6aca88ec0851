"""The cached path: the model's own forward pass, with shared prefixes in its own cache.

It is for models that cannot be packed. A long shared prefix is run once, and what follows it runs in padded batches.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mechprobe.arrays import Bools, Ints
from mechprobe.engine.backends.plain import attach_hooks
from mechprobe.engine.bridge.architecture import list_modules
from mechprobe.engine.bridge.forward import extend_cache, select_cache_rows
from mechprobe.engine.bridge.protocol import HookedModel
from mechprobe.engine.config import EngineConfig
from mechprobe.engine.devices import select_rows, upload
from mechprobe.engine.job import LOGITS, Job
from mechprobe.engine.kernels.matmul import Matmul
from mechprobe.engine.kernels.modules import Forward, find_matmul_forward, use_matmul
from mechprobe.engine.prefix_tree import PrefixTree
from mechprobe.engine.sites import Sites
from mechprobe.engine.unembedding import Unembedding
from mechprobe.progress import Task

_CACHED_PER_PASS_TOKEN = 16


class _Fork(NamedTuple):
    """Sibling subtrees, as the nodes from `start` to `stop`, and the cache of all before them."""

    start: int
    stop: int
    past: Any


@dataclass(frozen=True)
class CachedBackend:
    """Valid only while the engine is active."""

    hooked: HookedModel
    sites: Sites
    config: EngineConfig
    matmul: Matmul
    unembedding: Unembedding

    @property
    def _max_repeated_tokens(self) -> int:
        """A subtree that would repeat no more tokens than this is run as whole sequences."""
        return self.config.pass_size // 10

    def run(self, tree: PrefixTree, job: Job, task: Task) -> int:
        """Run a tree; return the number of tokens computed."""
        is_unobserved = np.ones(len(tree), bool)
        count = 0

        def run_batch(paths: list[Ints], past: Any) -> Any:
            nonlocal count
            count += sum(map(len, paths))
            nodes, _ = pad_paths(paths, left=False)
            distinct, first_rows = np.unique(nodes, return_index=True)
            is_new = is_unobserved[distinct]
            is_unobserved[distinct] = False
            task.step(is_new.sum() / len(tree))
            copies = self.select_cache_rows(past, np.zeros(len(paths), int))
            return self.run_pass(job, tree.rows[nodes], distinct[is_new], first_rows[is_new], copies)

        pending = [_Fork(0, len(tree), None)]
        while pending:
            start, stop, past = pending.pop()
            if tree.end[start] == stop and _count_repeated_tokens(tree, start) > self._max_repeated_tokens:
                prefix = _find_shared_prefix(tree, start)
                pending.append(_Fork(prefix[-1] + 1, stop, run_batch([prefix], past)))
                continue
            roots = _list_roots(tree, start, stop)
            paths = []
            depth = tree.depth[start]
            # The largest subtree comes last, so that few caches are held at a time.
            for root in sorted(roots, key=lambda root: root - tree.end[root]):
                if _count_repeated_tokens(tree, root) > self._max_repeated_tokens:
                    pending.append(_Fork(root, tree.end[root], past))
                else:
                    paths += [tree.get_path(leaf)[depth:] for leaf in _list_leaves(tree, root)]
            for batch in self._iterate_batches(paths, depth):
                run_batch(batch, past)
        return count

    def run_pass(
        self, job: Job, rows: Ints, nodes: Ints, observed_rows: Ints, past: Any, is_unpadded: Bools | None = None
    ) -> Any:
        """Run `rows` [batch, pos, column], and return the cache. Observers see `observed_rows` as `nodes`.

        `is_unpadded` marks what is not padding at the left, in the cache and then in the batch.
        """
        hooks = job.build_hooks(nodes, rows.reshape(-1, rows.shape[-1]), observed_rows)
        final = list[Tensor]()
        last = ("resid_post", self.hooked.cfg.n_layers - 1)
        last_hook = hooks.get(last, lambda x: x)

        def store_final_states(x: Tensor) -> Tensor:
            final.append(last_hook(x))
            return final[0]

        all_hooks = hooks | {last: store_final_states}
        with attach_hooks(self.sites, all_hooks, (rows.shape[0], rows.shape[1])), self._use_kernels():
            mask = None if is_unpadded is None else upload(is_unpadded.astype(int), self._device)
            past = extend_cache(self.hooked, upload(rows[..., 0].astype(int), self._device), past, mask)
        if (LOGITS, 0) in hooks:
            hooks[LOGITS, 0](self.unembedding.create_logits(select_rows(final[0], observed_rows)))
        return past

    def select_cache_rows(self, past: Any, rows: Ints) -> Any:
        return select_cache_rows(past, upload(rows, self._device))

    @contextmanager
    def _use_kernels(self) -> Iterator[None]:
        """Replace the `forward` of the model's own projections and experts, so that no weight is upcast."""
        with ExitStack() as undo, use_matmul(self.matmul):
            for attributes, forward in self._matmul_forwards:
                if "_old_forward" in attributes:  # which accelerate's hook calls
                    undo.callback(attributes.update, _old_forward=attributes["_old_forward"])
                    attributes["_old_forward"] = forward
                elif "forward" not in attributes:
                    undo.callback(attributes.pop, "forward")
                    attributes["forward"] = forward
            yield

    @cached_property
    def _matmul_forwards(self) -> list[tuple[dict[str, Any], Forward]]:
        forwards = ((vars(module), find_matmul_forward(module)) for module in list_modules(self.hooked))
        return [(attributes, forward) for attributes, forward in forwards if forward]

    @property
    def _device(self) -> torch.device:
        return torch.device(self.hooked.cfg.device)

    def _iterate_batches(self, paths: list[Ints], depth: int) -> Iterator[list[Ints]]:
        paths = sorted(paths, key=len, reverse=True)
        while paths:
            width = len(paths[0])
            size = max(
                1,
                min(self.config.pass_size // width, _CACHED_PER_PASS_TOKEN * self.config.pass_size // (depth + width)),
            )
            yield paths[:size]
            paths = paths[size:]


def pad_paths(paths: list[Ints], *, left: bool) -> tuple[Ints, Bools]:
    """Return nodes [path, pos], and which are not padding. Padding repeats a path's own first or last node."""
    width = max(map(len, paths))
    gaps = [(width - len(path), 0) if left else (0, width - len(path)) for path in paths]
    nodes = [np.pad(path, gap, "edge") for path, gap in zip(paths, gaps, strict=True)]
    is_unpadded = [np.pad(np.ones(len(path), bool), gap) for path, gap in zip(paths, gaps, strict=True)]
    return np.stack(nodes), np.stack(is_unpadded)


def _list_roots(tree: PrefixTree, start: int, stop: int) -> Ints:
    return start + np.flatnonzero(tree.depth[start:stop] == tree.depth[start])


def _list_leaves(tree: PrefixTree, root: int) -> Ints:
    nodes = np.arange(root, tree.end[root])
    return nodes[tree.end[nodes] == nodes + 1]


def _count_repeated_tokens(tree: PrefixTree, root: int) -> int:
    """Return how many tokens would be computed again if each sequence of a subtree ran apart."""
    return int((tree.depth[_list_leaves(tree, root)] - tree.depth[root] + 1).sum() - (tree.end[root] - root))


def _find_shared_prefix(tree: PrefixTree, root: int) -> Ints:
    """Return the nodes from a root down to the first that has several children."""
    nodes = np.arange(root, tree.end[root])
    return nodes[: np.argmax(tree.end[nodes] != tree.end[root])] if len(nodes) > 1 else nodes
