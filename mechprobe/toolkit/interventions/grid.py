"""The cells of a patching sweep: which positions of a source go to which of its target, and in what pieces."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from mechprobe.arrays import Bools, Ints, to_builtin
from mechprobe.engine import HEAD_SITES, NEURON, PATTERN, STREAM_SITES, get_hook_name, parse_site, upload
from mechprobe.errors import MechprobeError
from mechprobe.models.loaded import Layers, LoadedModel
from mechprobe.text.pieces import decode_pieces
from mechprobe.text.prompts import Encoded, NamedSpans, Span, covers_response, name_spans
from mechprobe.tidy import Axes
from mechprobe.toolkit.directions.direction import Direction, require_direction
from mechprobe.toolkit.interventions.branches import Baseline

By = Literal["position", "span", "layer"]
type Units = int | Sequence[int] | Sequence[tuple[int, int]] | None  # indices for every layer, or (layer, index)
Along = Direction | Mapping[str, Direction | None] | None


@dataclass(frozen=True)
class Alignment:
    """For each pair of prompts, positions in the source and as many in the target."""

    source: list[Ints]
    target: list[Ints]
    response: bool = False

    def locate_positions(self, pair: int, prompt_length: int, length: int, source_length: int) -> tuple[Ints, Ints]:
        """Return those positions in a target's sequence of `length` tokens, and in the source's with the same tail."""
        response = np.arange(prompt_length, length if self.response else 0)
        source_response = response - length + source_length
        return np.concatenate([self.target[pair], response]), np.concatenate([self.source[pair], source_response])

    def locate_nodes(self, base: Baseline, sequence: int, donor: Baseline | None = None) -> tuple[Ints, Ints]:
        """Return the positions in a baseline's sequence, and the source's nodes. `donor` is that of another model."""
        prompt, path = base.prompt_of[sequence], base.paths[sequence]
        source_path = (donor or base).source_paths.get(sequence, path)
        lengths = len(base.request.prompts[prompt]), len(path), len(source_path)
        positions, source_positions = self.locate_positions(base.first + prompt, *lengths)
        return positions, source_path[source_positions]


@dataclass(frozen=True)
class Grid:
    """Cells run over layers, then alignments, then pieces. A piece is a unit, a direction or the whole activation.

    In a joint grid all layers and units act in each cell.
    """

    site: str
    layers: list[int]
    alignments: list[Alignment]
    selected: Bools  # [layer, unit or direction]
    axes: Axes
    directions: Sequence[Direction | None] = (None,)
    units: Sequence[int] = ()  # the heads or neurons, at a site that has them
    tokens: Sequence[str] = ()  # the first target's, to label positions
    is_joint: bool = False

    @classmethod
    def of(
        cls,
        model: LoadedModel,
        sources: Sequence[Encoded],
        targets: Sequence[Encoded],
        *,
        site: str | None = None,
        by: By = "position",
        layers: Layers = None,
        heads: Units = None,
        neurons: Units = None,
        spans: NamedSpans | None = None,
        at: Span | None = None,
        along: Along = None,
        align: Literal["exact", "end"] = "exact",
        joint: bool = False,
        **unknown: object,
    ) -> Grid:
        if unknown:
            raise MechprobeError(
                f"This call does not take {min(unknown)}=. Its grid options are site, by, layers, heads, neurons, "
                "spans, at, along, align and joint."
            )
        if align not in ("exact", "end"):
            raise MechprobeError(f"align must be 'exact' or 'end'; got {align!r}.")
        if len(sources) != len(targets):
            raise MechprobeError(f"There are {len(sources)} source and {len(targets)} target prompts; pair them up.")
        if (spans is not None and by != "span") or (at is not None and by != "layer"):
            raise MechprobeError("spans= goes with by='span', and at= with by='layer'.")
        directions = list(along.values()) if isinstance(along, Mapping) else [along]
        fitted = [require_direction(direction, "along=") for direction in directions if direction is not None]
        site, layers = parse_site(site or (_home(fitted) if neurons is None else NEURON), layers)
        site = NEURON if neurons is not None and get_hook_name(str(site), 0) == get_hook_name(NEURON, 0) else site
        site = _check_site(site, sources, targets)
        if fitted and site not in STREAM_SITES:
            raise MechprobeError(f"A direction lives in the residual stream, so along= cannot go with site={site!r}.")
        chosen, is_unit_selected = select_units(model, site, layers, heads, neurons)
        model.require_editable(site)
        axes: Axes = {} if joint else {"patch_layer": chosen}
        if by == "position":
            alignments = _by_position(sources, targets)
            axes["position"] = range(len(alignments))
        elif by == "span":
            named = _by_span(sources, targets, spans, align)
            alignments, axes["span"] = list(named.values()), list(named)
        elif by == "layer":
            alignments = [align_span(sources, targets, "all" if at is None else at, align)]
        else:
            raise MechprobeError(f"by must be 'position', 'span' or 'layer', not {by!r}.")
        units = np.flatnonzero(is_unit_selected.any(0)).tolist()
        selected = is_unit_selected[:, units] if units else np.ones((len(chosen), len(directions)), bool)
        if units and not joint:
            axes["patch_neuron" if site == NEURON else "patch_head"] = units
        elif isinstance(along, Mapping):
            axes["along"] = list(along)
        directions = [direction and direction.check(model) for direction in directions]
        tokens = decode_pieces(model.tokenizer, targets[0].ids.tolist(), starts_sequence=True)
        return cls(site, chosen, alignments, selected, axes, directions, units, tokens, bool(joint))

    @property
    def steps(self) -> list[list[int]]:
        """The layers that each step of the sweep edits."""
        return [self.layers] if self.is_joint else [[layer] for layer in self.layers]

    @property
    def swept(self) -> Bools:
        """[step, piece]"""
        return np.ones((1, len(self.directions)), bool) if self.is_joint else self.selected

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(labels or ()) for labels in self.axes.values())

    def mix(self, x: Tensor, source: Tensor, layer: int, pieces: Ints) -> Tensor:
        """Each row of `x` with one piece of it taken from the same row of `source`."""
        if self.units:
            units, indices = np.array(self.units), np.arange(x.shape[1])
            if self.is_joint:
                is_taken = np.isin(indices, units[self.selected[self.layers.index(layer)]])[None]
            else:
                is_taken = units[pieces][:, None] == indices
            return torch.where(upload(is_taken.reshape(*is_taken.shape, *[1] * (x.ndim - 2)), x.device), source, x)
        out = source.clone()
        for piece, direction in enumerate(self.directions):
            if direction is not None:
                rows = upload(np.flatnonzero(pieces == piece), x.device)
                unit = upload(direction.unit(layer), x.device)
                out[rows] = x[rows] + ((source[rows] - x[rows]) @ unit)[:, None] * unit
        return out


def _check_site(site: str, sources: Sequence[Encoded], targets: Sequence[Encoded]) -> str:
    """Return the site's short name, if its hook has one."""
    if not isinstance(site, str) or site.endswith("hook_attn_scores"):
        raise MechprobeError(f"site={site!r} cannot be patched. For attention, use site='pattern'.")
    site = PATTERN if site == get_hook_name(PATTERN, 0).removeprefix("blocks.0.") else site
    for index, (source, target) in enumerate(zip(sources, targets, strict=True) if site == PATTERN else ()):
        if len(source) != len(target):
            raise MechprobeError(
                f"A pattern is over positions, so site='pattern' needs prompts of equal length. In pair {index}, the "
                f"source has {len(source)} tokens and the target {len(target)}."
            )
    return site


def select_units(
    model: LoadedModel, site: str, layers: Layers, heads: Units, neurons: Units = None
) -> tuple[list[int], Bools]:
    """Return the layers of a sweep, and which heads or neurons it takes in each: [layer, unit]."""
    if heads is not None and site not in (*HEAD_SITES, PATTERN):
        raise MechprobeError(f"heads= goes with the sites {', '.join([*HEAD_SITES, PATTERN])}, not with {site!r}.")
    if neurons is not None and site != NEURON:
        raise MechprobeError(f"neurons= goes with site='neuron', not with {site!r}.")
    kind, units = ("neuron", neurons) if site == NEURON else ("head", heads)
    try:
        given = np.atleast_1d(to_builtin(0 if units is None else units))
    except ValueError:
        given = np.zeros(0)
    if given.dtype.kind != "i" or given.shape[1:] not in ((), (2,)) or (given.ndim == 2 and layers is not None):
        raise MechprobeError(f"Give {kind}s as numbers, or else as (layer, {kind}) pairs without layers=.")
    chosen = sorted(model.layers(site, given[:, 0])) if given.ndim == 2 else model.layers(site, layers)
    has_units = site in (*HEAD_SITES, PATTERN, NEURON)
    counts = np.array([model.engine.sites.get_unit_count(site, layer) * has_units for layer in chosen])
    if units is None:
        return chosen, np.arange(counts.max()) < counts[:, None]
    is_selected = np.zeros((len(chosen), counts.max()), bool)
    for layer, unit in given.tolist() if given.ndim == 2 else product(chosen, given.tolist()):
        if not 0 <= unit < counts[row := chosen.index(layer % model.n_layers)]:
            raise MechprobeError(
                f"{model.name} has {kind}s 0 to {counts[row] - 1} at the site {site!r} of layer {chosen[row]}, and no "
                f"{kind} {unit}."
            )
        is_selected[row, unit] = True
    return chosen, is_selected


def _home(directions: Sequence[Direction]) -> str:
    """The site to patch if none is named."""
    sites = sorted({direction.site for direction in directions})
    if len(sites) > 1:
        raise MechprobeError(f"The directions were fitted at {' and '.join(sites)}. Patch along each in its own sweep.")
    return sites[0] if sites else "resid_pre"


def _by_position(sources: Sequence[Encoded], targets: Sequence[Encoded]) -> list[Alignment]:
    length = len(targets[0])
    for index, pair in enumerate(zip(sources, targets, strict=True)):
        for side, prompt in zip(("source", "target"), pair, strict=True):
            if len(prompt) != length:
                raise MechprobeError(
                    f"by='position' needs one common length, but {side} {index} has {len(prompt)} tokens and "
                    f"target 0 has {length}. Use by='span', which aligns prompts by their named parts."
                )
    by_position: list[list[Ints]] = [[np.array([position])] * len(targets) for position in range(length)]
    return [Alignment(positions, positions) for positions in by_position]


def _by_span(
    sources: Sequence[Encoded], targets: Sequence[Encoded], spans: NamedSpans | None, align: str
) -> dict[str, Alignment]:
    if spans is not None:
        return {name: align_span(sources, targets, span, align) for name, span in name_spans(spans, "spans").items()}
    alignments = {}
    for name in targets[0].partition():
        try:
            alignments[name] = align_span(sources, targets, name, align)
        except MechprobeError as error:
            warnings.warn(f"The span {name!r} is left out of the sweep. {error}", stacklevel=5)
    return alignments


def align_span(sources: Sequence[Encoded], targets: Sequence[Encoded], span: Span, align: str = "exact") -> Alignment:
    alignment = Alignment([], [], covers_response(span))
    for index, (source, target) in enumerate(zip(sources, targets, strict=True)):
        origin, goal = source.positions(span), target.positions(span)
        if len(origin) != len(goal) and align != "end":
            raise MechprobeError(
                f"In pair {index}, the span {span!r} has {len(origin)} tokens in the source and {len(goal)} in the "
                "target. Choose spans of equal length, or pass align='end' to patch their last tokens."
            )
        size = min(len(origin), len(goal))
        alignment.source.append(origin[len(origin) - size :])
        alignment.target.append(goal[len(goal) - size :])
    return alignment
