"""What the embedding, each head and each MLP write along a direction, or toward a logit difference."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from plotly.graph_objects import Figure
from torch import Tensor

from mechprobe import figures
from mechprobe.arrays import Ints
from mechprobe.engine import (
    CPU,
    PATTERN,
    USER_HOOKS,
    LinearNorm,
    get_active_stream,
    get_output_projection,
    get_output_scale,
    has_per_layer_input,
    list_attention_output_norms,
    to_cpu,
)
from mechprobe.errors import MechprobeError
from mechprobe.figures.notebook import NotebookDisplay
from mechprobe.models.loaded import LoadedModel
from mechprobe.progress import Task
from mechprobe.stats.intervals import summarise
from mechprobe.text.prompts import Encoded, NamedSpans, Prompts, Span, get_groups, name_spans
from mechprobe.tidy import tidy
from mechprobe.toolkit.directions.direction import Direction, require_direction
from mechprobe.toolkit.readouts.attention import HeadOutputsBySpan
from mechprobe.toolkit.readouts.labels import Groups, select_groups
from mechprobe.toolkit.readouts.log_probs import LogOdds
from mechprobe.toolkit.readouts.read import read
from mechprobe.toolkit.readouts.readouts import Activations, Readout
from mechprobe.toolkit.readouts.spread import PerToken
from mechprobe.toolkit.readouts.terms import Term

_VALUES_AT_ONCE = 2**23  # activations that are held while prompts are read a few at a time
_MISFIT = {"float32": 1e-3, "bfloat16": 5e-2}


class Component(NamedTuple):
    part: str  # embedding, head, attention bias, mixer, mlp, per-layer input or output bias
    layer: int | None = None
    head: int | None = None
    source_span: str | None = None

    def __str__(self) -> str:
        name = "MLP" if self.part == "mlp" else self.part
        return name + f" {self.layer}" * (self.layer is not None) + f".{self.head}" * (self.head is not None)


@dataclass(frozen=True, eq=False, repr=False)
class Decomposition(NotebookDisplay):
    """`values` is [prompt, part]. Each row sums to that prompt's `total`, and `parts` labels the columns."""

    values: Tensor
    total: Tensor
    components: list[Component]
    unit: str
    groups: list[Any] | None = None  # of a run's contexts, which are not independent
    has_source_spans: bool = False

    @property
    def parts(self) -> pd.DataFrame:
        """`part`, `layer` and `head`; with source spans also `source_span`, which is empty except for heads."""
        table = pd.DataFrame(self.components).astype({"layer": "Int64", "head": "Int64"})
        return table.fillna({"source_span": ""}) if self.has_source_spans else table.drop(columns="source_span")

    def to_frame(self) -> pd.DataFrame:
        """One row for each prompt and part: `prompt`, the columns of `parts`, and `value`."""
        table = tidy({"prompt": None, "row": None}, value=self.values)
        return table.join(self.parts, on="row")[["prompt", *self.parts, "value"]]

    def summary(self, *, groups: Groups = None) -> pd.DataFrame:
        """Each part's mean over prompts, with its 95% interval. `groups` has a label for each prompt."""
        return self.parts.assign(**summarise(self.values, groups=select_groups(groups, None, self.groups)).columns())

    def figure(self, *, groups: Groups = None) -> Figure:
        """Layers against heads, with the MLPs beside them. A head's source spans are summed."""
        indices, wholes = pd.factorize(pd.Series([own._replace(source_span=None) for own in self.components]))
        values = self.values.new_zeros(len(self.values), len(wholes)).index_add_(1, to_cpu(indices), self.values)
        summed = replace(self, values=values, components=list(wholes), has_source_spans=False)
        return figures.writers(summed.summary(groups=groups), unit=self.unit)

    def __repr__(self) -> str:
        return (
            f"Decomposition({len(self.values)} prompts x {len(self.parts)} parts; mean total {self.total.mean():.4g})"
        )

    def _list_display_tables(self) -> Mapping[str, pd.DataFrame]:
        return {"largest first": self.summary().sort_values("effect", key=abs, ascending=False).head(8)}


def decompose(
    model: LoadedModel,
    prompts: Prompts,
    along: Direction | LogOdds,
    *,
    layer: int = -1,
    at: Span | None = None,
    source_spans: NamedSpans | None = None,
) -> Decomposition:
    """Split a projection into what the embedding, each head, each MLP and each bias write.

    Norms keep the divisors that they had, so these are direct contributions, and say nothing of what a part does
    through later layers. A layer without heads has one part, `mixer`. A model whose residual stream is not a sum of its
    blocks' outputs is refused.

    Args:
        model: From `mp.load`.
        prompts: Any prompts.
        along: A direction, for its raw projection; or a `LogOdds` of single tokens, for that in nats at the last token.
        layer: The block after which the residual stream is read.
        at: The span to average over; by default where the direction was fitted.
        source_spans: Also split each head's part by the tokens that it attends to. A token counts with the first span
            that has it, and the others are `rest`.
    """
    if np.ndim(layer) or layer is None or isinstance(layer, str):
        raise MechprobeError(f"layer must be one index; got {layer!r}. Call decompose once for each layer.")
    spans = None if source_spans is None else name_spans(source_spans, "source_spans")
    (result,) = decompose_layers(
        model, model.encode(prompts), along, model.layers("resid_post", layer), at, spans
    ).values()
    return result


def decompose_layers(
    model: LoadedModel,
    encoded: Sequence[Encoded],
    along: Direction | LogOdds,
    layers: Sequence[int],
    at: Span | None,
    spans: Mapping[str, Span] | None,
) -> dict[int, Decomposition]:
    """Return `decompose` at each of `layers`, from one read."""
    last = max(layers)
    require_unedited_stream(model, last, "decompose")
    if isinstance(along, LogOdds):
        if last != model.n_layers - 1 or at not in (None, "last"):
            raise MechprobeError("A logit difference is split after the last layer, at the last token.")
        model.require_unembedding()
        tokens, at = _single_tokens(model, encoded, along), "last"
    else:
        along = require_direction(along, "decompose").check(model)
        at = along.prompt_span if at is None else at
        if along.site != "resid_post":
            raise MechprobeError(f"decompose needs a direction at resid_post, and this one is at {along.site}.")
    sites = _select_sites(model, layers)
    readouts: dict[str, Readout] = {
        site: _TokensOfTheMean(Activations(site=site, layers=own, at=at)) for site, own in sites.items()
    }
    if spans is not None and "head" in sites:
        sites[PATTERN] = sites["head"]
        readouts[PATTERN] = _TokensOfTheMean(HeadOutputsBySpan(spans, layers=sites["head"], at=at))
    span_names = readouts[PATTERN].labels if PATTERN in readouts else None
    longest = max(len(prompt.positions(at)) for prompt in encoded)
    size = max(1, _VALUES_AT_ONCE // (len(sites) * (last + 1) * model.d_model * max(longest, 1)))
    values: dict[int, list[Tensor]] = {layer: [] for layer in layers}  # [prompt, the parts and then their total]
    components = {}
    with Task("decomposing", len(encoded)) as task, model.engine.activate():
        for first in range(0, len(encoded), size):
            task.step(len(batch := encoded[first : first + size]))
            out = read(model, batch, readouts)
            used = ~out["resid_post"][:, :, -1, 0].isnan()  # [prompt, pos]
            states = {site: dict(zip(sites[site], x[used].double().unbind(1), strict=True)) for site, x in out.items()}
            for layer in layers:
                final = states["resid_post"][layer]
                if isinstance(along, LogOdds):
                    axes, constants = _toward_logits(model, final, tokens[first : first + size])
                else:
                    axes, constants = along.unit(layer).double().expand(len(final), -1), {}
                parts = _compute_contributions(model, states, axes, layer, span_names) | constants
                total = (final * axes).sum(-1) + sum(constants.values())
                values[layer].append(_by_prompt(torch.stack([*parts.values(), total], -1), used).float())
                components[layer] = list(parts)
    unit, groups = "logit difference" if isinstance(along, LogOdds) else "raw projection", get_groups(encoded)
    joined = {layer: torch.cat(own) for layer, own in values.items()}
    return {
        layer: Decomposition(own[:, :-1], own[:, -1], components[layer], unit, groups, spans is not None)
        for layer, own in joined.items()
    }


def require_unedited_stream(model: LoadedModel, last_layer: int, caller: str) -> None:
    edits = model.steering.edits
    if any(edit.site.removeprefix("hook_").startswith("resid") and min(edit.layers) <= last_layer for edit in edits):
        raise MechprobeError(
            f"Steering or an edit writes to the residual stream by layer {last_layer}, so that is not the sum of the "
            f"model's own components. Call {caller} outside the `with` block."
        )


def _by_prompt(values: Tensor, used: Tensor) -> Tensor:
    """Means [prompt, part] of values [token, part], whose tokens are those that `used` [prompt, pos] marks."""
    prompt_of_token, _ = used.nonzero(as_tuple=True)
    sums = values.new_zeros(len(used), values.shape[1]).index_add_(0, prompt_of_token, values)
    return sums / used.sum(1, keepdim=True)


class _TokensOfTheMean(PerToken):
    """The tokens that a mean over the span would take, kept apart."""

    def terms(self, prompts: Sequence[Encoded]) -> Iterator[Term]:
        return (term._replace(weight=1.0) for term in self.readout.terms(prompts))


def _single_tokens(model: LoadedModel, prompts: Sequence[Encoded], odds: LogOdds) -> Ints:
    """[prompt, 2]"""
    answers = [term.continuation for term in odds.token_terms(prompts)]
    if longer := [ids for ids in answers if len(ids) != 1]:
        raise MechprobeError(
            f"A logit difference needs answers of one token, not {[model.token_text(i) for i in longer[0]]}."
        )
    model.check_tokens(tokens := np.reshape(answers, (-1, 2)), 1)
    return tokens


def _toward_logits(model: LoadedModel, final: Tensor, tokens: Ints) -> tuple[Tensor, dict[Component, Tensor]]:
    """Each prompt's axis in the residual stream, and what the output adds whatever that holds."""
    head = model.engine.get_unembedding()
    ids = to_cpu(tokens)
    normed, rows = head.apply_final_norm(final.float()).cpu().double(), head.weight[ids].cpu().double()
    biases = torch.zeros(ids.shape, device=CPU) if head.bias is None else head.bias[ids].cpu()
    logits = torch.einsum("pd,ptd->pt", normed, rows) + biases
    # Soft-capping or scaling multiplies the difference by the slope between the two logits.
    slope = (head.transform(logits).diff() / logits.diff()).nan_to_num(1.0)
    norm = head.linearize_norm()
    difference = -rows.diff(dim=1)[:, 0] * slope
    constant = difference @ norm.shift - (biases.diff() * slope)[:, 0]
    return norm.pull_back(difference, final, normed)[0], {Component("output bias"): constant}


def _select_sites(model: LoadedModel, targets: Sequence[int]) -> dict[str, list[int]]:
    """Return the layers to read at each site. Where a block's output has no site, it is a difference of residuals."""
    last_layer = max(targets)
    layers = {
        site: [layer for layer in model.engine.sites.get_layers(site) if layer <= last_layer]
        for site in ("head", "attn_out", "mlp_out", "resid_mid", "resid_post")
    }
    is_regular = all(len(layers[site]) > last_layer for site in ("attn_out", "mlp_out"))
    if is_regular:
        layers["resid_mid"] = []
    if is_regular and not has_per_layer_input(model.engine.hooked):
        layers["resid_post"] = sorted(targets)
    return {site: selected for site, selected in layers.items() if selected} | {"resid_pre": [0]}


def _compute_contributions(
    model: LoadedModel,
    states: Mapping[str, Mapping[int, Tensor]],
    axes: Tensor,
    last_layer: int,
    span_names: Sequence[str] | None,
) -> dict[Component, Tensor]:
    """`states` has [token, ...] activations by site and layer, and `axes` is [token, d_model]."""
    hooked = model.engine.hooked
    if get_active_stream(hooked) is not None:
        raise _describe_failure(model, "blocks mix several residual streams")
    residual = states["resid_pre"][0]
    scales = [get_output_scale(hooked, layer) for layer in range(last_layer + 1)]
    contributions = {Component("embedding"): prod(scales) * (residual * axes).sum(-1)}
    for layer in range(last_layer + 1):
        heads, mixer, mid, mlp, post = (
            states.get(site, {}).get(layer) for site in ("head", "attn_out", "resid_mid", "mlp_out", "resid_post")
        )
        if mlp is None and mid is not None and post is not None:
            mlp = post - mid
        if mixer is None and post is not None:
            mixer = (post - (0 if mlp is None else mlp) if mid is None else mid) - residual
        outputs = {"mixer": mixer, "mlp": mlp}
        residual = residual + sum(output for output in outputs.values() if output is not None)
        if has_per_layer_input(hooked) and post is not None and mid is None:
            outputs["per-layer input"] = post / scales[layer] - residual
            residual = post / scales[layer]
        residual = residual * scales[layer]
        scaled_axes = axes * prod(scales[layer:])
        if heads is not None and mixer is not None:
            by_span = states[PATTERN][layer] if span_names else heads[:, None]
            if (by_span.nansum(1) - heads.nan_to_num()).norm() > _MISFIT[model.precision] * heads.nan_to_num().norm():
                raise _describe_failure(model, f"heads in layer {layer} are not their patterns times their values")
            contributions |= _split_by_head(model, layer, by_span, mixer, scaled_axes, span_names or [None])
            del outputs["mixer"]
        for part, output in outputs.items():
            if output is not None:
                contributions[Component(part, layer)] = (output * scaled_axes).sum(-1)
    final = states["resid_post"][last_layer]
    if (residual - final).norm() > _MISFIT[model.precision] * final.norm():
        raise _describe_failure(model, "residual stream is not the sum of its blocks' outputs")
    return contributions


def _split_by_head(
    model: LoadedModel, layer: int, heads: Tensor, written: Tensor, axes: Tensor, span_names: Sequence[str | None]
) -> dict[Component, Tensor]:
    """`heads` is [token, span, head, d_head]. Some blocks scale or normalise the heads' sum before they add it."""
    sites = model.engine.sites
    matrix, bias = get_output_projection(model.engine.hooked, layer, sites.get_module(sites["head", layer])[0])
    head_count = sites.get_head_count("head", layer)
    heads = heads[:, :, :head_count, : len(matrix) // head_count]  # without the padding of layers that differ in width
    summed = (heads.sum(1).flatten(1).to(matrix) @ matrix + (0 if bias is None else bias.to(matrix))).cpu().double()
    for norm in list_attention_output_norms(model.engine.hooked, layer):
        pulled, mismatch = LinearNorm.from_module(norm, matrix[0]).pull_back(axes, summed, written)
        if mismatch < _MISFIT[model.precision]:
            by_head = ((pulled.to(matrix) @ matrix.T).cpu().view(heads[:, :1].shape) * heads).sum(-1)
            labels = (Component("head", layer, head, span) for head in range(head_count) for span in span_names)
            parts = dict(zip(labels, by_head.mT.flatten(1).T, strict=True))
            if bias is not None and bias.any():
                parts[Component("attention bias", layer)] = (written * axes).sum(-1) - by_head.sum((1, 2))
            return parts
    raise _describe_failure(model, f"attention output in layer {layer} is not the sum of its heads")


def _describe_failure(model: LoadedModel, finding: str) -> MechprobeError:
    is_edited = model.steering.edits or model.engine.find_user_code() == USER_HOOKS
    cause = "Under your edits or hooks" if is_edited else f"In the architecture of {model.name}"
    return MechprobeError(f"{cause}, the {finding}, so it cannot be decomposed.")
