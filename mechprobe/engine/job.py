"""What a pass does at each hook: edit activations, then let observers see them. All paths share this."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from mechprobe.arrays import Ints
from mechprobe.engine.devices import select_rows, upload
from mechprobe.engine.kernels.patterns import Patterns
from mechprobe.errors import MechprobeError

LOGITS = "logits"
PATTERN = "pattern"  # whose hooks receive `Patterns`
NEURON = "neuron"
HEAD_SITES = {"head": "attn.hook_z", "q": "attn.hook_q", "k": "attn.hook_k", "v": "attn.hook_v"}
STREAM_SITES = ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out")
_TENSOR_HOOKS = HEAD_SITES | {site: f"hook_{site}" for site in STREAM_SITES}
_HOOKS = _TENSOR_HOOKS | {PATTERN: "attn.hook_pattern", NEURON: "mlp.hook_post"}
_BEFORE_MLP = {*HEAD_SITES, PATTERN, "resid_pre", "resid_mid", "attn_out"}
_BEFORE_BLOCKS = ("hook_embed", "hook_pos_embed", "embed.", "pos_embed.", "rotary_emb.")
AFTER_BLOCKS = ("hook_unembed", "ln_final.", "unembed.")  # prefixes of hook names

type Path = Literal["packed", "cached", "plain"]  # the ways to run a job, the fastest first
type Hooks = dict[tuple[str, int], Callable[[Any], Any]]  # (site, layer) to a function of that activation's rows


def is_outside_blocks(site: str) -> bool:
    return site.startswith((*_BEFORE_BLOCKS, *AFTER_BLOCKS))


def is_inside_mlp(site: str) -> bool:
    return get_hook_name(site, 0).startswith("blocks.0.mlp.")


def get_hook_name(site: str, layer: int) -> str:
    """A site is a short name from above, a TransformerLens hook name within a block, or one outside the blocks."""
    return site if is_outside_blocks(site) else f"blocks.{layer}.{_HOOKS.get(site, site)}"


def parse_site(site: str, layers: Any) -> tuple[str, Any]:
    """Split a full hook name, such as `blocks.3.hook_resid_post`, into a site and its layer. Others pass unchanged."""
    if not (isinstance(site, str) and (match := re.fullmatch(r"blocks\.(\d+)\.(.+)", site))):
        return site, layers
    if layers is not None and np.ravel(layers).tolist() != [int(match[1])]:
        raise MechprobeError(f"site={site!r} names its own layer, so it cannot go with layers={layers!r}.")
    return {hook: name for name, hook in _TENSOR_HOOKS.items()}.get(match[2], match[2]), int(match[1])


@dataclass(frozen=True, eq=False)
class Edit:
    """`change(activations, layer, *arguments)` gives new values for the tokens that the edit acts on.

    In a tree's rows it has one column that says whether it acts, and then one for each argument.
    """

    site: str
    layers: Sequence[int]
    change: Callable[..., Tensor]
    n_arguments: int = 0
    skips_first_token: bool = False  # unless the span names its index
    # If set, a number for each prompt of a call. The edit's column holds it plus one, and `change` gets it.
    prompt_variants: Ints | None = None


class Observer(Protocol):
    @property
    def site(self) -> str: ...

    @property
    def layers(self) -> Sequence[int]: ...

    @property
    def nodes(self) -> Ints | None:
        """The nodes that it reads, in ascending order, or None for all."""

    def create_callback(self, nodes: Ints) -> Callable[[Any, int], None] | None:
        """Return the callback for the activations of `nodes` and their layer, or None if it reads none of them."""

    def reset(self) -> None:
        """Forget what was read, before a second attempt."""


class OutputRows(NamedTuple):
    """The rows of a pass whose MLP output in `layer` is needed. No observer reads a later layer."""

    layer: int
    rows: Ints


@dataclass(frozen=True)
class Job:
    """The rows that it runs on have the token, and then the columns of each edit in turn."""

    edits: Sequence[Edit]
    observers: Sequence[Observer]
    pre_edit_observers: Sequence[Observer] = ()

    def list_sites(self) -> set[str]:
        return {edit.site for edit in self.edits} | {
            observer.site for observer in (*self.pre_edit_observers, *self.observers)
        }

    def get_last_layer(self, layer_count: int) -> int:
        """Return the deepest layer that an observer depends on."""
        observers = (*self.pre_edit_observers, *self.observers)
        return max(
            layer_count - 1 if observer.site == LOGITS else max(observer.layers, default=0) for observer in observers
        )

    def find_output_rows(self, nodes: Ints, last_layer: int) -> OutputRows | None:
        """Return None if all `nodes` need their MLP output in `last_layer`."""

        def follows_mlp(part: Edit | Observer) -> bool:
            return part.site == LOGITS or (last_layer in part.layers and part.site not in _BEFORE_MLP)

        is_needed = np.arange(len(nodes)) == len(nodes) - 1  # an MLP may not accept an empty input
        parts: list[Edit | Observer] = [*self.edits, *self.pre_edit_observers, *self.observers]
        for part in filter(follows_mlp, parts):
            if isinstance(part, Edit) or part.nodes is None:
                return None
            is_needed |= np.isin(nodes, part.nodes[slice(*np.searchsorted(part.nodes, [nodes[0], nodes[-1] + 1]))])
        return None if is_needed.all() else OutputRows(last_layer, np.flatnonzero(is_needed))

    def build_hooks(self, nodes: Ints, rows: Ints, observed_rows: Ints | None = None) -> Hooks:
        """`nodes` ascend. If the pass has more rows than nodes, `observed_rows` has the row of each node."""
        steps: dict[tuple[str, int], list[Callable[[Any], Any]]] = defaultdict(list)

        def add_observers(observers: Sequence[Observer]) -> None:
            for observer in observers:
                if observe := observer.create_callback(nodes):
                    for layer in observer.layers:
                        steps[observer.site, layer].append(
                            partial(_observe, observe, layer, None if observer.site == LOGITS else observed_rows)
                        )

        add_observers(self.pre_edit_observers)
        columns = iter(rows.T[1:])
        for edit in self.edits:
            edited_rows = np.flatnonzero(variants := next(columns))
            arguments = [next(columns)[edited_rows] for _ in range(edit.n_arguments)]
            arguments += [] if edit.prompt_variants is None else [variants[edited_rows] - 1]
            if not len(edited_rows):
                continue
            for layer in edit.layers:
                steps[edit.site, layer].append(partial(_apply_edit, edit, layer, edited_rows, arguments))
        add_observers(self.observers)
        return {key: partial(_apply_in_order, functions) for key, functions in steps.items()}


def _apply_edit(edit: Edit, layer: int, edited_rows: Ints, arguments: list[Ints], x: Any) -> Any:
    if isinstance(x, Patterns):
        return x.add_edit(
            edited_rows, lambda rows, indices: edit.change(rows, layer, *(values[indices] for values in arguments))
        )
    index = upload(edited_rows, x.device)
    return x.index_copy(0, index, edit.change(x[index].float(), layer, *arguments).to(x.dtype))


def _observe(observe: Callable[[Any, int], None], layer: int, observed_rows: Ints | None, x: Any) -> Any:
    observe(x if observed_rows is None else select_rows(x, observed_rows), layer)
    return x


def _apply_in_order(functions: Sequence[Callable[[Any], Any]], x: Any) -> Any:
    for function in functions:
        x = function(x)
    return x


class ActivationCache:
    """Stores one site's activations at every node of a tree, on the device that computed them."""

    nodes: Ints | None = None

    def __init__(self, site: str, layers: Sequence[int], node_count: int) -> None:
        self.site, self.layers, self.node_count = site, layers, node_count
        self.values: dict[int, Tensor] = {}

    def create_callback(self, nodes: Ints) -> Callable[[Tensor, int], None]:
        return lambda x, layer: self.store_activations(x, layer, nodes)

    def store_activations(self, x: Tensor, layer: int, nodes: Ints) -> None:
        if layer not in self.values:
            self.values[layer] = x.new_empty((self.node_count, *x.shape[1:]))
        self.values[layer][upload(nodes, x.device)] = x.to(self.values[layer].dtype)

    def get_activations(self, layer: int, nodes: Ints) -> Tensor:
        return select_rows(self.values[layer], nodes.astype(int))

    def reset(self) -> None:
        self.values.clear()


class _PatternCache(ActivationCache):
    """Stores each pass's `Patterns`. On the packed path, those hold queries and no weights."""

    def __init__(self, site: str, layers: Sequence[int], node_count: int) -> None:
        super().__init__(site, layers, node_count)
        self.passes: dict[int, list[tuple[Ints, Patterns]]] = defaultdict(list)

    def store_activations(self, x: Any, layer: int, nodes: Ints) -> None:
        self.passes[layer].append((nodes, x))

    def get_activations(self, layer: int, nodes: Ints) -> Tensor:
        """Return [node, head, key position], padded with zeros."""
        indices, parts = [], []
        for pass_nodes, patterns in self.passes[layer]:
            if len(selected := np.flatnonzero((nodes >= pass_nodes[0]) & (nodes <= pass_nodes[-1]))):
                indices.append(selected)
                parts.append(patterns.compute_rows(nodes[selected] - pass_nodes[0]))
        width = max(part.shape[-1] for part in parts)
        padded = torch.cat([torch.nn.functional.pad(part, (0, width - part.shape[-1])) for part in parts])
        return select_rows(padded, np.argsort(np.concatenate(indices)))

    def reset(self) -> None:
        self.passes.clear()


def create_activation_cache(site: str, layers: Sequence[int], node_count: int) -> ActivationCache:
    return (_PatternCache if site == PATTERN else ActivationCache)(site, layers, node_count)
