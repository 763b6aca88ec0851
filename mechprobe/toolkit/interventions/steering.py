"""Edits that act in every call inside a block: three along a direction, and any of the user's own."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from numbers import Real
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from mechprobe.arrays import Ints, to_builtin
from mechprobe.engine import Edit, Engine, OutsideHook, parse_site, record_first_tokens, upload
from mechprobe.errors import MechprobeError
from mechprobe.models.loaded import Layers, LoadedModel
from mechprobe.toolkit.directions.direction import Direction, compute_bases, list_directions, require_stream

Mode = Literal["add", "ablate", "cap"]


def create_steering_edits(
    model: LoadedModel,
    direction: Direction | Sequence[Direction],
    layers: Layers,
    mode: Mode,
    strength: float | Sequence[float],
    site: str | None = None,
) -> list[Edit]:
    """Return an edit for each site that `site` stands for."""
    directions = [own.check(model) for own in list_directions(direction, "steer")]
    if mode not in get_args(Mode):
        raise MechprobeError(f"mode must be 'add', 'ablate' or 'cap', not {mode!r}.")
    if mode != "ablate" and (len(directions) > 1 or site == "all"):
        raise MechprobeError(f"Several directions, and site='all', go with mode='ablate', not with mode={mode!r}.")
    strengths = to_builtin(strength)
    listed = strengths if isinstance(strengths, list) else [strengths]
    if not listed or not all(isinstance(value, Real) and math.isfinite(value) for value in listed):
        raise MechprobeError(f"The strength must be a finite number, or one for each prompt, not {strength!r:.80}.")
    values, variants = np.unique(np.array(listed, np.float32), return_inverse=True)
    first, bases = directions[0], compute_bases(directions) if mode == "ablate" else None

    def change(x: Tensor, layer: int, variant: Ints | None = None) -> Tensor:
        if x.shape[1:] != first.vectors.shape[1:]:
            raise MechprobeError(
                f"site={site!r} is not as wide as the residual stream, so a direction does not fit it."
            )
        factor = float(values[0]) if variant is None else upload(values[variant, None], x.device)
        if bases is not None:
            basis = upload(bases[layer], x.device)
            return x - factor * (x @ basis.T) @ basis
        if mode == "add":
            return x + factor * upload(first.vectors[layer], x.device)
        excess = (first.along(x, layer)[:, None] - factor).clamp(min=0).nan_to_num()
        return x - excess * upload(first.unit(layer) * first.get_scale(layer), x.device)

    sites = select_steering_sites(model, site or first.site, layers)
    if mode == "cap" and list(sites) != [first.site]:
        raise MechprobeError(f"mode='cap' needs the direction's own site, {first.site!r}, where its means were fitted.")
    # The first token's norm is up to a hundred times the others', so `ablate` and `cap` would change it the most.
    options: dict[str, Any] = {
        "skips_first_token": mode != "add",
        "prompt_variants": variants if listed is strengths else None,
    }
    return [Edit(own_site, own_layers, change, **options) for own_site, own_layers in sites.items()]


def select_steering_sites(model: LoadedModel, site: str, layers: Layers) -> dict[str, list[int]]:
    """Return the layers by site. `all` is everything that writes to the residual stream; the embedding is layer 0's."""
    if site == "all":
        outputs = {own: model.layers(own, model.layers("resid_post", layers)) for own in ("attn_out", "mlp_out")}
        return ({"resid_pre": [0]} if 0 in outputs["attn_out"] else {}) | outputs
    site, layers = parse_site(site, layers)
    require_stream(site)
    selected = model.layers(site, layers)
    model.require_editable(site)
    return {site: selected}


def users_edit(function: Callable[[Tensor, int], Tensor], site: str, layers: Sequence[int]) -> Edit:
    if not callable(function):
        raise MechprobeError("edit takes a function(x, layer) that returns the new activations.")

    def change(x: Tensor, layer: int) -> Tensor:
        if not isinstance(new := function(x, layer), Tensor) or new.shape != x.shape:
            found = tuple(new.shape) if isinstance(new, Tensor) else type(new).__name__
            raise MechprobeError(f"An edit must return a tensor shaped like its input, {tuple(x.shape)}, not {found}.")
        return new.to(x.device)

    return Edit(site, layers, change)


@contextmanager
def steered_hooks(engine: Engine, edit: Edit, spans: tuple[str | int, ...]) -> Iterator[None]:
    """Makes the edit in TransformerLens's own calls too. Their `reset_hooks` leaves these hooks in place."""

    skips_first_token = edit.skips_first_token and 0 not in spans
    first_token_masks: deque[Tensor] = deque(maxlen=1)

    def steer_rows(layer: int, rows: Tensor) -> Tensor:
        if edit.prompt_variants is not None:
            raise MechprobeError("A strength for each prompt needs model.read or model.generate, not model.hooked.")
        if "all" not in spans:
            raise MechprobeError(
                f"TransformerLens sees only tokens, so it cannot steer at {', '.join(map(str, spans))!r}. Use "
                "model.cache, model.read or model.generate inside this block, or steer with at='all'."
            )
        changed = edit.change(rows.to(torch.float32, copy=True), layer).to(rows.dtype)
        if skips_first_token:
            return torch.where(first_token_masks[0].to(rows.device).reshape(-1, 1), rows, changed)
        return changed

    with ExitStack() as hooks:
        if skips_first_token:
            hooks.enter_context(record_first_tokens(engine.hooked, lambda: engine.is_active, first_token_masks.append))
        for layer in edit.layers:
            site = engine.sites[edit.site, layer]
            hooks.enter_context(site.attach_hook(OutsideHook(engine, site, partial(steer_rows, layer))))
        yield
