"""A shallow clone of a bridged model's module tree, on which packed passes run.

The clone is the architecture's own transformers code with the same weight tensors, and without TransformerLens's
wrappers. It differs in three ways: it uses the engine's kernels, attention goes to the caller of the pass, and only
the hooks in use exist. The user's model is never changed.
"""

import copy
import operator
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from mechprobe.arrays import Ints
from mechprobe.engine.bridge.architecture import find_scaled_sublayer, get_active_stream, list_attention_windows
from mechprobe.engine.bridge.protocol import HookedModel, find_transformers_model
from mechprobe.engine.devices import upload
from mechprobe.engine.job import LOGITS, PATTERN, Hooks, OutputRows, is_inside_mlp, is_outside_blocks
from mechprobe.engine.kernels.attention import Softmax
from mechprobe.engine.kernels.modules import ROTARY_FUNCTIONS, Forward, find_fused_forward, find_matmul_forward
from mechprobe.engine.sites import Site, Sites

_IGNORED_ATTENTION_OPTIONS = {"dropout", "position_ids", "use_cache", "cache_position", "is_causal"}
_SITES_IN_EVERY_CLONE = {LOGITS, PATTERN, "resid_pre", "resid_post"}
# Whether q, k and v alternate by head in a fused projection. It is found once, since the parts may be edited later.
_IS_INTERLEAVED: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


class UnpackableError(Exception):
    """The model does something that a packed pass cannot reproduce."""


class _StopPass(Exception):
    """No later layer is needed."""


class Attention(Protocol):
    """Takes [kv_head, pos, group, d] queries and [kv_head, pos, d] keys and values; returns the queries' shape."""

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, softmax: Softmax) -> Tensor: ...


@dataclass(frozen=True)
class Entry:
    """Start at a residual hook with a known state, and skip everything before it."""

    site: str
    layer: int
    state: Tensor


@dataclass
class _Pass:
    """The state of the running pass. Clones hold none, so that they can be reused."""

    windows: list[int | None]
    active_stream: int | None
    attention: Attention
    hooks: Hooks
    entry: Entry | None
    last_layer: int
    output_rows: OutputRows | None
    layer: int = 0
    attention_call_count: int = 0
    final_states: Tensor | None = None

    def apply_stream_hook(self, site: str, layer: int, x: Tensor) -> Tensor:
        """`x` is a block's input or output."""
        if (hook := self.hooks.get((site, layer))) is None:
            return x
        if self.active_stream is None:
            return hook(x[0])[None]
        return x.select_scatter(hook(x[self.active_stream, 0])[None], 0, self.active_stream)


_current_pass: ContextVar[_Pass] = ContextVar("pass")


class ModuleClone:
    """Has hooks at `sites`, and at `_SITES_IN_EVERY_CLONE`."""

    def __init__(self, hooked: HookedModel, all_sites: Sites, sites: frozenset[str]) -> None:
        self.windows, self._active_stream = list_attention_windows(hooked), get_active_stream(hooked)
        self._hooked = hooked
        self._may_fuse_mlp = not any(map(is_inside_mlp, sites))
        self._clones: dict[int, Any] = {}
        self._originals: list[nn.Module] = []
        self._wrappers: list[nn.Module] = [hooked.blocks]
        self._configs: list[PreTrainedConfig] = []
        self._model = self._clone(find_transformers_model(hooked))
        for layer, block in enumerate(hooked.blocks):
            if self._may_fuse_mlp and id(mlp := block._modules.get("mlp")) in self._clones:
                _wrap_forward(self._clones[id(mlp)], _run_mlp)
            for site in sites:
                self._add_hook(all_sites, site, layer)
            _wrap_forward(self._clone(block), _run_block, layer)
        vars(self._clone(hooked.unembed.original_component))["forward"] = _store_final_states
        self._snapshot = self._take_snapshot()

    def is_current(self) -> bool:
        """Return whether the model still has the modules, attributes and code that were cloned. Weights are shared."""
        snapshot = self._take_snapshot()
        return len(snapshot) == len(self._snapshot) and all(map(operator.is_, snapshot, self._snapshot))

    def run(
        self,
        tokens: Ints,
        positions: Ints,
        attention: Attention,
        hooks: Hooks,
        entry: Entry | None = None,
        output_rows: OutputRows | None = None,
    ) -> Tensor | None:
        """Run one pass up to the last hook. If that is at the logits, return the states after the final norm.

        With `output_rows`, that layer's MLP skips all other rows, whose outputs are then meaningless.
        """
        last_layer = len(self.windows) - 1 if (LOGITS, 0) in hooks else max(layer for _, layer in hooks)
        state = _Pass(self.windows, self._active_stream, attention, hooks, entry, last_layer, output_rows)
        device = torch.device(self._hooked.cfg.device)
        input_ids, position_ids = (upload(x[None].astype(int), device) for x in (tokens, positions))
        token = _current_pass.set(state)
        try:
            with suppress(_StopPass):
                self._model(input_ids=input_ids, position_ids=position_ids, use_cache=False)
        finally:
            _current_pass.reset(token)
        return state.final_states

    def _take_snapshot(self) -> list[Any]:
        values: list[Any] = []
        for source in (*self._originals, *self._configs):
            values += vars(source).values()
        for module in (*self._originals, *self._wrappers):
            values += module._modules.values()
        classes: list[Any] = list(map(type, self._originals))
        values += classes
        for cls in dict.fromkeys(classes):
            values += [cls.forward, *map(getattr(cls.forward, "__globals__", {}).get, ROTARY_FUNCTIONS)]
        return values

    def _clone(self, module: Any) -> Any:
        if id(module) not in self._clones:
            is_wrapper = module._modules.get("_original_component") is not None
            self._clones[id(module)] = self._unwrap(module) if is_wrapper else self._copy_module(module)
        return self._clones[id(module)]

    def _unwrap(self, wrapper: Any) -> Any:
        """TransformerLens splits a fused projection and runs the parts, so the parts hold the true weights."""
        self._wrappers.append(wrapper)
        parts = wrapper._modules
        clone = self._clone(parts["_original_component"])
        if "qkv" in parts:
            fused, d_head = parts["qkv"].original_component, wrapper.config.d_head
            if fused not in _IS_INTERLEAVED:
                rows = fused.weight.T if isinstance(fused, Conv1D) else fused.weight
                _IS_INTERLEAVED[fused] = torch.equal(rows[d_head], parts["k"].original_component.weight[0])
            self._concatenate_projections(
                fused, [parts["q"], parts["k"], parts["v"]], d_head if _IS_INTERLEAVED[fused] else None
            )
        elif hasattr(wrapper, "split_gate_up_matrix"):
            self._concatenate_projections(
                getattr(wrapper.original_component, wrapper.fused_attr), [parts["gate"], parts["in"]], None
            )
        return clone

    def _concatenate_projections(self, fused: Any, parts: list[Any], d_head: int | None) -> None:
        vars(self._clone(fused))["forward"] = partial(_concatenate_outputs, list(map(self._clone, parts)), d_head)

    def _copy_module(self, module: Any) -> Any:
        self._originals.append(module)
        clone = object.__new__(type(module))
        attributes = vars(clone)
        attributes.update(vars(module), training=False, _forward_hooks={}, _forward_pre_hooks={})
        attributes.pop("forward", None)
        attributes["_modules"] = {
            name: child if child is None or name == "parametrizations" else self._clone(child)
            for name, child in module._modules.items()
        }
        if isinstance(config := attributes.get("config"), PreTrainedConfig):
            attributes["config"] = self._copy_config(config)
        if forward := find_matmul_forward(clone) or find_fused_forward(clone, may_fuse_mlp=self._may_fuse_mlp):
            attributes["forward"] = forward
        if (device := getattr(attributes.get("_hf_hook"), "execution_device", None)) is not None:
            _wrap_forward(clone, _run_on_device, device)
        return clone

    def _copy_config(self, config: Any) -> Any:
        """A multimodal wrapper builds its masks by the config of its text model, so inner ones are copied too."""
        if id(config) not in self._clones:
            self._configs.append(config)
            inner = {
                key: self._copy_config(own) for key, own in vars(config).items() if isinstance(own, PreTrainedConfig)
            }
            self._clones[id(config)] = copy.copy(config)
            vars(self._clones[id(config)]).update(inner, _attn_implementation_internal="mechprobe")
        return self._clones[id(config)]

    def _add_hook(self, all_sites: Sites, site_name: str, layer: int) -> None:
        """A wrapper's `hook_in` and `hook_out` are the input and output of the module that it wraps."""
        if (site := all_sites.find_site(site_name, layer)) is None:
            return
        if is_outside_blocks(site_name):
            raise UnpackableError(f"{site_name} lies outside the blocks")
        original, end = all_sites.get_module(site)
        hook = partial(_apply_hook, (site_name, layer), site)
        if scaled := find_scaled_sublayer(self._hooked.blocks[layer], site.point):
            original, hook = scaled.module, partial(_apply_scaled_hook, hook, scaled.scale)
        if id(original) not in self._clones:
            raise UnpackableError(f"{site_name} lies inside a module")
        _wrap_forward(self._clones[id(original)], _map_input if end == "hook_in" else _map_output, hook)


class ClonePool:
    """Keeps a clone for each set of sites, until the model changes."""

    def __init__(self, hooked: HookedModel, sites: Sites) -> None:
        self._hooked, self._sites = hooked, sites
        self._clones: dict[frozenset[str], ModuleClone] = {}

    def get_clone(self, sites: set[str]) -> ModuleClone:
        key = frozenset(sites - _SITES_IN_EVERY_CLONE)
        if key in self._clones and not self._clones[key].is_current():
            self._clones.clear()
        if key not in self._clones:
            self._clones[key] = ModuleClone(self._hooked, self._sites, key)
        return self._clones[key]


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, scaling: float | None = None, **options: Any
) -> tuple[Tensor, None]:
    state = _current_pass.get()
    window, cap, sinks = (options.pop(name, None) for name in ("sliding_window", "softcap", "s_aux"))
    option_names = (name for name, value in options.items() if value is not None and not name.startswith("output_"))
    unknown = [name for name in option_names if name not in _IGNORED_ATTENTION_OPTIONS]
    if window != state.windows[state.layer]:
        raise UnpackableError(
            f"the sliding window of layer {state.layer} is {window}, and its config says {state.windows[state.layer]}"
        )
    if attention_mask is not None or unknown:
        raise UnpackableError(f"its attention takes {', '.join(unknown) or 'a mask of its own'}")
    state.attention_call_count += 1
    kv_head_count = k.shape[1]
    grouped = q[0].unflatten(0, (kv_head_count, -1)).transpose(1, 2)  # [kv_head, pos, group, d]
    softmax = Softmax(scaling or q.shape[-1] ** -0.5, cap, None if sinks is None else sinks.view(kv_head_count, -1))
    output = state.attention(state.layer, grouped, k[0], v[0], softmax)
    return output.transpose(0, 1).flatten(1, 2)[None], None  # [1, pos, head, d]


AttentionInterface.register("mechprobe", _attend)  # only the clones' configs name it


def _wrap_forward(clone: nn.Module, wrapper: Forward, *arguments: Any) -> None:
    vars(clone)["forward"] = partial(wrapper, *arguments, clone.forward)


def _concatenate_outputs(parts: list[Any], d_head: int | None, x: Tensor) -> Tensor:
    if d_head is None:
        return torch.cat([part(x) for part in parts], -1)
    return torch.cat([part(x).unflatten(-1, (-1, d_head)) for part in parts], -1).flatten(-2)


def _run_on_device(device: Any, forward: Forward, *args: Any, **kwargs: Any) -> Any:
    return forward(*send_to_device(args, device), **send_to_device(kwargs, device))


def _apply_hook(key: tuple[str, int], site: Site, x: Tensor) -> Tensor:
    hook = _current_pass.get().hooks.get(key)
    return x if hook is None else site.write_back(x, site.map_rows(hook, x))


def _apply_scaled_hook(hook: Callable[[Tensor], Tensor], scale: float, x: Tensor) -> Tensor:
    """The block multiplies the result by `scale` again."""
    changed = hook(scaled := x * scale)
    return x if changed is scaled else changed / scale


def _map_input(function: Callable[[Tensor], Tensor], forward: Forward, *args: Any, **kwargs: Any) -> Any:
    if args:
        return forward(function(args[0]), *args[1:], **kwargs)
    return forward(**kwargs | {"hidden_states": function(kwargs["hidden_states"])})


def _map_output(function: Callable[[Tensor], Tensor], forward: Forward, *args: Any, **kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    return (function(output[0]), *output[1:]) if isinstance(output, tuple) else function(output)


def _run_mlp(forward: Forward, *args: Any, **kwargs: Any) -> Any:
    """Later tokens depend only on the last layer's keys and values, so its MLP is needed only where it is read."""
    state = _current_pass.get()
    if state.output_rows is None or state.layer != state.output_rows.layer or kwargs or [x.ndim for x in args] != [3]:
        return forward(*args, **kwargs)
    (x,), index = args, upload(state.output_rows.rows, args[0].device)
    scatter = lambda rows: rows.new_zeros(*x.shape[:2], rows.shape[2]).index_copy_(1, index, rows)  # noqa: E731
    return _map_output(scatter, forward, x.index_select(1, index))


def _run_block(layer: int, forward: Forward, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    state = _current_pass.get()
    entry = state.entry
    if entry and layer < entry.layer:
        return x
    if entry and layer == entry.layer:
        x = entry.state[None]
    if not (entry and (layer, "resid_post") == (entry.layer, entry.site)):
        state.layer, state.attention_call_count = layer, 0
        x = forward(state.apply_stream_hook("resid_pre", layer, x), *args, **kwargs)
        if state.attention_call_count != 1 or not isinstance(x, Tensor):
            raise UnpackableError("its blocks do not use the shared attention interface of transformers")
    x = state.apply_stream_hook("resid_post", layer, x)
    if layer >= state.last_layer and (LOGITS, 0) not in state.hooks:
        raise _StopPass
    return x


def _store_final_states(x: Tensor) -> Tensor:
    _current_pass.get().final_states = x[0]
    raise _StopPass
