"""Path patching: what a head sends straight to some receivers, with every other head held as it was."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from mechprobe.arrays import Bools, Ints
from mechprobe.engine import Edit, upload
from mechprobe.errors import MechprobeError
from mechprobe.models.loaded import Layers, LoadedModel
from mechprobe.text.prompts import Prompts, Span
from mechprobe.toolkit.interventions.branches import Baseline, EditAt
from mechprobe.toolkit.interventions.grid import Grid, Units, select_units
from mechprobe.toolkit.interventions.patching import Pairs
from mechprobe.toolkit.interventions.sweep import Part, Sweep, run_sweep
from mechprobe.toolkit.readouts.labels import Labels
from mechprobe.toolkit.readouts.readouts import Readout

RESID_FINAL = "resid_final"
_INPUTS = ("q", "k", "v")

type Receivers = dict[str, Bools]  # by site: [layer, head]. An MLP's output stands for its input, and has one column


def patch_path(
    model: LoadedModel,
    source: Prompts,
    target: Prompts,
    readouts: Mapping[str, Readout],
    *,
    to: str | Mapping[str, Sequence[tuple[int, int]] | Sequence[int]] = RESID_FINAL,
    layers: Layers = None,
    heads: Units = None,
    at: Span | None = None,
    align: Literal["exact", "end"] = "exact",
    labels: Labels = None,
) -> Sweep:
    """Patch one head at a time with its output on the source, and let the change reach only some receivers.

    On the way, MLPs and state-space layers respond, and other heads keep their outputs on the target, as in Wang et
    al., "Interpretability in the Wild". Whatever follows a receiver responds freely.

    Args:
        model: From `mp.load`.
        source: The prompts that activations come from.
        target: The prompts that are patched and read.
        readouts: What to measure, by name.
        to: `resid_final`; or a dict with `(layer, head)` pairs under `q`, `k` or `v`, and layers under `mlp`.
        layers: Of the sending heads.
        heads: As for `patch`.
        at: The span at which they are patched; by default every position.
        align: As for `patch`.
        labels: As for `patch`.

    Returns:
        Each readout as `[prompt, layer, head, *readout axes]`.
    """
    options = {"site": "head", "by": "layer", "layers": layers, "heads": heads, "at": at, "align": align}
    pairs = Pairs.of(model, source, target, readouts, **options)
    receivers = _parse_receivers(model, to)

    def create_part(group: range) -> Part:
        base = pairs.baseline(
            group,
            sites={"head": _get_held_layers(model, min(pairs.grid.layers))}
            | {site: _list_layers(own) for site, own in receivers.items()},
        )
        return Part(base, partial(_patch_senders, base, pairs.grid, receivers), base.sums)

    return run_sweep("patching paths", pairs.grid, pairs.of_target, map(create_part, pairs.groups()), labels=labels)


def _parse_receivers(
    model: LoadedModel, to: str | Mapping[str, Sequence[tuple[int, int]] | Sequence[int]]
) -> Receivers:
    if to == RESID_FINAL:
        return {}
    ranks = dict.fromkeys(_INPUTS, 2) | {"mlp": 1}
    if (
        not isinstance(to, Mapping)
        or not to
        or any(ranks.get(name) != np.ndim(np.array(own, object)) for name, own in to.items())
    ):
        raise MechprobeError(
            f"to is {RESID_FINAL!r}, or (layer, head) pairs under q, k or v and layers under mlp, as in "
            "{'q': [(9, 9)], 'mlp': [8]}."
        )
    receivers = {}
    own: Any  # layers for "mlp", and otherwise (layer, head) pairs
    for name, own in to.items():
        site = "mlp_out" if name == "mlp" else name
        layers, is_selected = (
            (model.layers(site, own), np.ones((1, 1), bool)) if name == "mlp" else select_units(model, site, None, own)
        )
        receivers[site] = np.zeros((model.n_layers, is_selected.shape[1]), bool)
        receivers[site][layers] = is_selected
    return receivers


def _get_held_layers(model: LoadedModel, first_layer: int) -> list[int]:
    return [layer for layer in model.layers("head", None) if layer >= first_layer]


def _list_layers(is_receiver: Bools) -> list[int]:
    return np.flatnonzero(is_receiver.any(1)).tolist()


def _patch_senders(
    base: Baseline, grid: Grid, receivers: Receivers, layers: list[int], chosen: Bools
) -> dict[str, Tensor]:
    (layer,), kept = layers, base.kept["head"]
    later = {
        site: receiving
        for site in receivers
        if (receiving := [own for own in _list_layers(receivers[site]) if own >= layer + (site in _INPUTS)])
    }
    cells: list[dict[int, EditAt]] = [{} for _ in grid.units]
    reaching = base.paths if later or not receivers else {}  # nothing reaches a receiver in an earlier layer
    for sequence, path in reaching.items():
        positions, source_nodes = grid.alignments[0].locate_nodes(base, sequence)
        sent = path.copy()
        sent[positions] = source_nodes
        differs = (kept.get_activations(layer, sent) != kept.get_activations(layer, path)).any(-1).cpu().numpy()
        # A packed model mixes positions only in its heads. With those held, only the positions that are read matter.
        read = base.positions_read(sequence)
        for piece in np.flatnonzero(chosen[0]).tolist():
            changed = np.flatnonzero(differs[:, grid.units[piece]])
            held = (
                np.arange(changed.min(initial=len(path)), len(path))
                if receivers or base.path != "packed"
                else read[read >= changed.min(initial=len(path))]
            )
            cells[piece][sequence] = EditAt(held, (path[held], sent[held], piece))

    def hold(x: Tensor, at_layer: int, own_nodes: Ints, sent_nodes: Ints, pieces: Ints) -> Tensor:
        unchanged = kept.get_activations(at_layer, own_nodes).to(x)
        return (
            grid.mix(unchanged, kept.get_activations(layer, sent_nodes).to(x), layer, pieces)
            if at_layer == layer
            else unchanged
        )

    holding = Edit("head", _get_held_layers(base.model, layer), hold, n_arguments=3)
    if not later:
        return base.branch([holding], cells)
    arrived, changed_cells = base.watch(holding, cells, later)

    def receive(site: str, x: Tensor, at_layer: int, nodes: Ints) -> Tensor:
        is_receiver = upload(receivers[site][at_layer, : x.shape[1]], x.device)
        return torch.where(is_receiver[:, None], arrived[site].get_activations(at_layer, nodes).to(x), x)

    return base.branch([Edit(site, layers, partial(receive, site), 1) for site, layers in later.items()], changed_cells)
