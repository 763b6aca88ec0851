"""Self-tests that decide how a model is run: whether a path reproduces it, and how exact a kernel is."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mechprobe.arrays import Ints
from mechprobe.engine.backends.packed import KeyValueCache, Resume
from mechprobe.engine.devices import download
from mechprobe.engine.job import LOGITS, ActivationCache, Edit, Job, Path, create_activation_cache
from mechprobe.engine.kernels.matmul import Kernel
from mechprobe.engine.kernels.selection import KernelError
from mechprobe.engine.prefix_tree import PrefixTree
from mechprobe.engine.sites import Sites
from mechprobe.engine.sizes import ModelShape
from mechprobe.engine.unembedding import Unembedding

_ANSWER_LENGTH = 32  # tokens in each mean log-probability

type Run = Callable[..., Any]  # Engine.run


def are_rows_close(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    """The tolerance allows for rounding. A wrong mask or position exceeds it by far."""
    return len(first) == len(second) and all(
        a.shape == b.shape and bool(((a - b).norm(dim=1) <= 1e-3 * a.norm(dim=1) + 1e-6).all())
        for a, b in zip(download(first), download(second), strict=True)
    )


def check_path(run: Run, path: Path, site: str, sites: Sites, shape: ModelShape) -> bool:
    """Return whether `path` gives the plain path's activations and logits on a forked tree, with `site` edited."""
    site = "resid_post" if site == LOGITS else site
    layers, tokens = sites.get_layers(site), np.random.default_rng(0).integers(shape.d_vocab, size=10)
    rows = np.stack([tokens, np.arange(10) == 7], 1).astype(np.int32)

    def read_outputs(own_path: Path) -> list[Tensor]:
        tree = PrefixTree.build([rows[:3]], [(0, rows[3:6]), (0, rows[6:])], share=own_path != "plain")
        caches = [create_activation_cache(site, layers, len(tree)), _LogitCache(LOGITS, [0], len(tree))]
        run(tree, Job([Edit(site, layers[:1], lambda x, layer: x / 2)], caches), own_path)
        nodes = np.concatenate([tree.get_path(leaf) for leaf in tree.leaves])
        outputs = [cache.get_activations(layer, nodes).flatten(1) for cache in caches for layer in cache.layers]
        if site == "resid_post":  # again for an observer of few nodes, whose passes skip rows of the last MLP
            logits = _LogitCache(LOGITS, [0], len(tree))
            logits.nodes = np.sort(tree.leaves)
            run(tree, Job([], [logits]), own_path)
            outputs.append(logits.get_activations(0, tree.leaves))
        return outputs

    return are_rows_close(read_outputs(path), read_outputs("plain"))


def _build_chain(shape: ModelShape, edit_count: int = 0) -> PrefixTree:
    """Return one sequence of random tokens, with `edit_count` edits that act everywhere."""
    rows = np.ones((6, 1 + edit_count), np.int32)
    rows[:, 0] = np.random.default_rng(0).integers(shape.d_vocab, size=len(rows))
    return PrefixTree.build([rows], [(0, rows[:0])])


def check_resume(run: Run, shape: ModelShape) -> bool:
    """Return whether a packed pass that starts at the last block gives the logits of a whole pass."""
    tree, last_layer = _build_chain(shape), shape.n_layers - 1
    kv_cache, states = KeyValueCache.create(tree), ActivationCache("resid_pre", [last_layer], len(tree))
    whole, resumed = (_LogitCache(LOGITS, [0], len(tree)) for _ in range(2))
    run(tree, Job([], [states, whole]), "packed", kv_cache=kv_cache)
    resume = Resume(np.ones(len(tree), int), np.arange(len(tree)), kv_cache, states, last_layer)
    run(tree, Job([], [resumed]), "packed", resume=resume)
    return are_rows_close([whole.values[0]], [resumed.values[0]])


def check_mid_residual(run: Run, layers: Sequence[int], shape: ModelShape) -> bool:
    """Return whether restoring `resid_mid` undoes a change of `resid_pre`, in each of `layers`."""
    tree = _build_chain(shape, edit_count=2)
    mid, expected, actual = (
        ActivationCache(site, layers, len(tree)) for site in ("resid_mid", "resid_post", "resid_post")
    )
    run(tree, Job([], [mid, expected]), "plain")
    perturb = Edit("resid_pre", layers, lambda x, layer: x.flip(-1))
    run(tree, Job([perturb, Edit("resid_mid", layers, lambda x, layer: mid.values[layer])], [actual]), "plain")
    return are_rows_close(list(expected.values.values()), list(actual.values.values()))


def check_edit_acts(run: Run, site: str, layers: Sequence[int], shape: ModelShape) -> bool:
    """Return whether the model goes on with what an edit at `site` returns. Some hooks only show a copy."""
    tree = _build_chain(shape, edit_count=1)
    unedited, edited = (_LogitCache(LOGITS, [0], len(tree)) for _ in range(2))
    run(tree, Job([], [unedited]), "plain")
    run(tree, Job([Edit(site, layers, lambda x, layer: x.flip(-1) / 2)], [edited]), "plain")
    return not torch.equal(unedited.values[0], edited.values[0])


def check_unembedding(run: Run, unembedding: Unembedding, shape: ModelShape) -> bool:
    """Return whether `unembedding` takes the last block's output to the model's own logits."""
    tree, last_layer = _build_chain(shape), shape.n_layers - 1
    states, logits = ActivationCache("resid_post", [last_layer], len(tree)), _LogitCache(LOGITS, [0], len(tree))
    run(tree, Job([], [states, logits]), "plain")
    actual = unembedding.create_logits(states.values[last_layer]).compute_rows(np.arange(len(tree)))
    return are_rows_close([logits.values[0].log_softmax(-1)], [actual.log_softmax(-1)])


class _LogitCache(ActivationCache):
    def store_activations(self, x: Any, layer: int, nodes: Ints) -> None:
        super().store_activations(x.compute_rows(np.arange(len(nodes))), layer, nodes)


def create_error_function(
    run_with: Callable[[Kernel, PrefixTree, Job], Any], sequences: Sequence[Ints], shape: ModelShape
) -> Callable[[Kernel], KernelError]:
    """Return a function that compares a kernel with float64 matmuls on the token `sequences`."""
    prefixes = [np.asarray(ids, np.int32)[:, None] for ids in sequences]
    tree = PrefixTree.build(prefixes, [(index, prefix[:0]) for index, prefix in enumerate(prefixes)])
    next_tokens = np.roll(tree.rows[:, 0], -1).astype(int)  # at the end of a sequence, any token will do

    def read_outputs(kernel: Kernel) -> tuple[Tensor, Tensor]:
        states = ActivationCache("resid_post", sorted({shape.n_layers // 2, shape.n_layers - 1}), len(tree))
        scores = _ScoreCache(next_tokens)
        run_with(kernel, tree, Job([], [states, scores]))
        return scores.values[0].cpu(), torch.cat(download(list(states.values.values())))

    expected_scores, expected_states = read_outputs(Kernel("float64"))

    def measure_error(kernel: Kernel) -> KernelError:
        scores, states = read_outputs(kernel)
        errors = scores - expected_scores
        means = torch.stack([chunk.mean() for chunk in errors.tensor_split(max(1, len(errors) // _ANSWER_LENGTH))])
        relative = (states - expected_states).norm(dim=-1) / expected_states.norm(dim=-1).clamp(min=1e-30)
        return KernelError(*(float(values.abs().max()) for values in (errors, means, relative)))

    return measure_error


class _ScoreCache(ActivationCache):
    def __init__(self, next_tokens: Ints) -> None:
        super().__init__(LOGITS, [0], len(next_tokens))
        self.next_tokens = next_tokens

    def store_activations(self, x: Any, layer: int, nodes: Ints) -> None:
        super().store_activations(x.log_probs(np.arange(len(nodes)), self.next_tokens[nodes]), layer, nodes)
