"""Where each site lies in a model, and how its tensor maps to one row for each token.

Every path reads and writes a site through `Site.map_rows`, so a site means the same on all of them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformer_lens.hook_points import LensHandle

from mechprobe.engine.bridge.protocol import HookedModel, find_transformers_model
from mechprobe.engine.job import AFTER_BLOCKS, HEAD_SITES, NEURON, PATTERN, get_hook_name, is_outside_blocks
from mechprobe.errors import MechprobeError

# For blocks in which TransformerLens has no alias: the hook under the attention module, by head site.
_PROJECTION_HOOKS = {"head": "o.hook_in", "q": "q.hook_out", "k": "k.hook_out", "v": "v.hook_out"}


@dataclass(frozen=True)
class Site:
    """One site in one layer."""

    name: str
    point: Any  # the TransformerLens HookPoint
    head_count: int | None = None  # set at a head site, whose rows are [head, d_head]
    has_gate: bool = False  # each head's query is followed by a gate of equal width, which is not part of the site
    # The hook sees only the MLP's input. The skip connection holds the same tensor, so edits are written into it.
    writes_in_place: bool = False

    def map_rows(
        self, function: Callable[[Tensor], Tensor], x: Tensor, token_shape: tuple[int, int] | None = None
    ) -> Tensor:
        """Return `x`, the hook point's tensor, after `function` has mapped its [token, ...] rows to new rows.

        `token_shape` is the [batch, pos] shape of the input ids, if it is known.
        """
        conversion = None if self.head_count else getattr(self.point, "hook_conversion", None)
        converted = conversion.convert(x) if conversion else x
        axis = self._get_position_axis(converted)
        by_token = converted[None] if converted.ndim == 2 else converted.movedim(axis, 1)
        if token_shape and by_token.shape[:2] not in (token_shape, (1, token_shape[0] * token_shape[1])):
            raise MechprobeError(f"{self.name} has shape {tuple(x.shape)}, which is not one row for each token.")
        rows = by_token.flatten(0, 1)
        if self.head_count:
            rows = rows.reshape(len(rows), self.head_count, -1)
        rows, *gate = rows.chunk(2, -1) if self.has_gate else [rows]
        if (new_rows := function(rows)) is rows:
            return x
        changed = (torch.cat([new_rows, *gate], -1) if gate else new_rows).reshape(by_token.shape)
        changed = changed[0] if converted.ndim == 2 else changed.movedim(1, axis)
        return (conversion.revert(changed) if conversion else changed).reshape(x.shape)

    def write_back(self, original: Tensor, changed: Tensor) -> Tensor:
        """Return the tensor that the model continues with. `original` is the one that entered the hook point."""
        return original.copy_(changed) if self.writes_in_place and changed is not original else changed

    @contextmanager
    def attach_hook(self, hook: Callable[[nn.Module, tuple[Tensor], Tensor], Tensor]) -> Iterator[None]:
        """Register a forward hook after any others. TransformerLens's `reset_hooks` leaves it in place."""
        with self.point.register_forward_hook(hook) as handle:
            entry = LensHandle(handle, is_permanent=True)
            self.point.fwd_hooks.append(entry)  # some hook points are called only while this list has entries
            try:
                yield
            finally:
                self.point.fwd_hooks = [other for other in self.point.fwd_hooks if other is not entry]

    def _get_position_axis(self, x: Tensor) -> int:
        if str(self.point.name).endswith(("hook_pattern", "hook_attn_scores")):
            return 2
        return (getattr(self.point, "pos_dim", None) if x.ndim > 3 else None) or 1


class Sites:
    """The sites of one TransformerLens model."""

    def __init__(self, hooked: HookedModel) -> None:
        self._hooked = hooked
        self._is_bridge = find_transformers_model(hooked) is not None
        self._points: dict[str, Any] = dict(hooked.hook_dict)
        self._sites: dict[str, Site | None] = {}

    def __getitem__(self, key: tuple[str, int]) -> Site:
        if (site := self.find_site(*key)) is None:
            raise KeyError(key)
        return site

    def find_site(self, site: str, layer: int) -> Site | None:
        """Return None if the layer has no such site. A site outside the blocks counts with the nearest one."""
        if is_outside_blocks(site) and layer != (self._hooked.cfg.n_layers - 1) * site.startswith(AFTER_BLOCKS):
            return None
        if (name := get_hook_name(site, layer)) not in self._sites:
            self._sites[name] = self._locate_site(name, layer)
        return self._sites[name]

    def get_layers(self, site: str) -> list[int]:
        """Return the layers that have the site."""
        return [layer for layer in range(self._hooked.cfg.n_layers) if self.find_site(site, layer)]

    def get_head_count(self, site: str, layer: int) -> int:
        """Return 0 if the layer has no such head site."""
        return getattr(self.find_site(site, layer), "head_count", None) or 0

    def get_unit_count(self, site: str, layer: int) -> int:
        """Return the length of the axis of heads or neurons at a site that has one, and otherwise 0."""
        if site == NEURON:
            projection, _ = self.get_module(self[site, layer]) if self._is_bridge else (None, "")
            return getattr(projection, "in_features", None) or getattr(projection, "nx", self._hooked.cfg.d_mlp)
        return self.get_head_count("head" if site == PATTERN else site, layer)

    def get_module(self, site: Site) -> tuple[nn.Module | None, str]:
        """Return the transformers module whose input or output the site is, and the last part of the hook's name."""
        path, _, end = site.point.name.rpartition(".")
        module = self._hooked.get_submodule(path)._modules.get("_original_component")
        return module if end in ("hook_in", "hook_out") else None, end

    def _locate_site(self, name: str, layer: int) -> Site | None:
        point = self._points.get(name)
        if head_site := next((site for site in HEAD_SITES if get_hook_name(site, layer) == name), None):
            point = point or self._points.get(f"blocks.{layer}.self_attn.{_PROJECTION_HOOKS[head_site]}")
            if point and head_site == "head" and self._is_bridge and self.get_module(Site(name, point))[0] is None:
                return None  # without one output projection, as in a mixture of attention experts, heads do not add up
            return point and self._locate_heads(name, point, head_site, layer)
        return point and Site(
            name, point, writes_in_place=self._is_bridge and name == get_hook_name("resid_mid", layer)
        )

    def _locate_heads(self, name: str, point: Any, head_site: str, layer: int) -> Site:
        """Head counts come from the layer's own projection, since they can differ between layers."""
        cfg = self._hooked.cfg
        head_count = cfg.n_heads if head_site in ("head", "q") else cfg.n_key_value_heads or cfg.n_heads
        if not self._is_bridge:
            return Site(name, point, head_count)
        children = self._hooked.blocks[layer]._modules
        attention = (children.get("attn") or children["self_attn"]).original_component
        if hasattr(attention, "kv_lora_rank"):  # latent attention expands keys and values for every query head
            return Site(name, point, cfg.n_heads)
        has_gate = head_site == "q" and bool(getattr(cfg, "gated_q_proj", False))
        projection, _ = self.get_module(Site(name, point))
        if isinstance(projection, nn.Linear):
            width = projection.in_features if head_site == "head" else projection.out_features
            d_head = getattr(attention, "v_head_dim", None) if head_site in ("head", "v") else None
            head_count = width // (d_head or getattr(attention, "head_dim", cfg.d_head)) // (1 + has_gate)
        return Site(name, point, head_count, has_gate)
