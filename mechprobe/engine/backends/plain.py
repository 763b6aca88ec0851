"""The plain path: one whole sequence at a time, through TransformerLens's own forward pass and hooks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mechprobe.arrays import Ints
from mechprobe.engine.bridge.protocol import HookedModel
from mechprobe.engine.bridge.user_code import require_user_code_runs
from mechprobe.engine.devices import upload
from mechprobe.engine.job import LOGITS, PATTERN, Hooks, Job
from mechprobe.engine.kernels.patterns import DenseSource, Patterns
from mechprobe.engine.prefix_tree import PrefixTree
from mechprobe.engine.sites import Sites
from mechprobe.engine.unembedding import Logits
from mechprobe.errors import MechprobeError
from mechprobe.progress import Task


def run(hooked: HookedModel, sites: Sites, tree: PrefixTree, job: Job, task: Task) -> int:
    """Run an unshared tree; return the number of tokens computed."""
    with require_user_code_runs(hooked):
        for start in np.flatnonzero(tree.depth == 0):
            nodes = np.arange(start, tree.end[start])
            task.step(len(nodes) / len(tree))
            run_sequence(hooked, sites, tree.rows[nodes, 0], job.build_hooks(nodes, tree.rows[nodes]))
    return len(tree)


def run_sequence(hooked: HookedModel, sites: Sites, tokens: Ints, hooks: Hooks) -> None:
    with attach_hooks(sites, hooks, (1, len(tokens))):
        logits = hooked(upload(tokens[None].astype(int), torch.device(hooked.cfg.device)))[0]
    if (LOGITS, 0) in hooks:
        hooks[LOGITS, 0](Logits(logits, logits.shape[-1]))


@contextmanager
def attach_hooks(sites: Sites, hooks: Hooks, token_shape: tuple[int, int]) -> Iterator[None]:
    """Attach `hooks` after the user's own hooks, for one forward pass on input ids of shape `token_shape`."""
    call_counts = {key: 0 for key in hooks if key[0] != LOGITS}
    values: dict[int, Tensor] = {}

    def run_hook(key: tuple[str, int], module: Any, inputs: tuple[Tensor], x: Tensor) -> Tensor:
        call_counts[key] += 1
        hook = partial(hook_pattern, key[1]) if key[0] == PATTERN else hooks[key]
        return sites[key].write_back(inputs[0], sites[key].map_rows(hook, x, token_shape))

    def store_values(layer: int, module: Any, inputs: tuple[Tensor], x: Tensor) -> Tensor:
        return sites["v", layer].map_rows(lambda rows: values.setdefault(layer, rows), x)

    def hook_pattern(layer: int, rows: Tensor) -> Tensor:
        patterns = hooks[PATTERN, layer](Patterns(DenseSource(rows, partial(_get_values, values, layer)), rows))
        return patterns.compute_rows(np.arange(len(rows))).to(rows.dtype) if patterns.edits else rows

    with ExitStack() as handles:
        for key in call_counts:
            handles.enter_context(sites[key].attach_hook(partial(run_hook, key)))
        for layer in (layer for site, layer in hooks if site == PATTERN and sites.find_site("v", layer)):
            handles.enter_context(sites["v", layer].attach_hook(partial(store_values, layer)))
        yield
    for key, count in call_counts.items():
        if count != 1:
            frequency = f"fires {count} times in one forward pass of" if count else "never fires in"
            raise MechprobeError(f"{sites[key].name} {frequency} this model, so it cannot be read or edited.")


def _get_values(values: dict[int, Tensor], layer: int) -> Tensor:
    if layer not in values:
        raise MechprobeError(f"Layer {layer} has no site 'v', so its heads' outputs cannot be split by source span.")
    return values[layer]
