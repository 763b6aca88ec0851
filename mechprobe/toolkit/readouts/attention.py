"""Readouts of attention: the weight that each head gives to spans of the prompt, and what it takes from them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from mechprobe.arrays import Bools, Ints
from mechprobe.engine import PATTERN, Patterns, split_rows, upload
from mechprobe.errors import MechprobeError
from mechprobe.models.loaded import Layers, LoadedModel
from mechprobe.text.prompts import Continuation, Encoded, NamedSpans, Span, covers_response, name_spans, names
from mechprobe.toolkit.readouts.readouts import Readout
from mechprobe.toolkit.readouts.terms import Points, Term

REST = "rest"


class AttentionWeights(Readout):
    """The share of each head's attention that goes to each span: `[prompt, layer, head, key_span]`.

    Args:
        key_spans: A list of spans, or a dict of spans by label. With `all`, the last axis is `key_pos`: every position,
            padded with NaN.
        at: The queries to average over; by default the last token.
        layers: By default all that have heads.
        responses: As for `Readout`.
    """

    site, labelled_axis, is_recordable = PATTERN, 1, False

    def __init__(
        self,
        key_spans: NamedSpans | Literal["all"] = "all",
        *,
        at: Span | None = None,
        layers: Layers = None,
        responses: Sequence[Continuation] | None = None,
    ) -> None:
        super().__init__(at=at, layers=layers, responses=responses)
        is_by_position = isinstance(key_spans, str) and key_spans == "all"
        self.key_spans = {} if is_by_position else name_spans(key_spans, "key_spans")
        self.axes = "head", "key_pos" if is_by_position else "key_span"
        self.labels = list(self.key_spans) or None

    def width(self, model: LoadedModel) -> int:
        return int(model.engine.hooked.cfg.n_heads) * max(1, len(self.key_spans))

    def token_terms(self, prompts: Sequence[Encoded]) -> Iterator[Term]:
        """A term's `data` is the spans' masks [span, key position], or else which positions its sequence has."""
        terms = list(super().token_terms(prompts))
        lengths = [len(prompts[term.prompt]) + len(term.continuation) for term in terms]
        for term, length in zip(terms, lengths, strict=True):
            masks = self._build_masks(prompts[term.prompt], length) if self.key_spans else None
            yield term._replace(data=np.arange(max(lengths)) < length if masks is None else masks)

    def _build_masks(self, prompt: Encoded, length: int) -> Bools:
        masks = np.zeros((len(self.key_spans), length), bool)
        for mask, span in zip(masks, self.key_spans.values(), strict=True):
            mask[prompt.positions(span)] = True
            mask[len(prompt) :] = covers_response(span)
        return masks

    def take(self, x: Any, layer: int, rows: Ints, points: Points) -> Tensor:
        chunks = split_rows(np.arange(len(rows)))
        return torch.cat([self._reduce_weights(x, rows[chunk], points.data[chunk]) for chunk in chunks])

    def _reduce_weights(self, x: Patterns, rows: Ints, masks: Any) -> Tensor:
        weights = x.compute_rows(rows)
        if self.key_spans:
            return torch.einsum("rhk,rsk->rhs", weights, _stack_masks(masks, weights))
        if len(widths := {len(mask) for mask in masks}) > 1:
            raise MechprobeError("With key_spans='all', a sweep needs sources and targets of equal length.")
        resized = torch.nn.functional.pad(weights, (0, widths.pop() - weights.shape[-1]))
        return resized.where(upload(np.stack(masks), weights.device)[:, None], torch.nan)


class HeadOutputsBySpan(AttentionWeights):
    """Each head's output, split by the span that it comes from: [prompt, layer, span, head, d_head].

    A token counts with the first span that has it, and the last span is all the rest.
    """

    labelled_axis = 0

    def __init__(self, spans: Mapping[str, Span], **options: Any) -> None:
        if names(spans.get(REST, REST)) != (REST,):
            raise MechprobeError(f"source_spans: the label {REST!r} stands for all other tokens. Choose another.")
        super().__init__({name: span for name, span in spans.items() if name != REST} | {REST: "all"}, **options)
        self.axes = "span", "head", "d_head"

    def _build_masks(self, prompt: Encoded, length: int) -> Bools:
        masks = super()._build_masks(prompt, length)
        return np.asarray(masks & (masks.cumsum(0) == 1))

    def _reduce_weights(self, x: Patterns, rows: Ints, masks: Any) -> Tensor:
        weights = x.compute_rows(rows)
        return x.source.sum_values(rows, weights[:, None] * _stack_masks(masks, weights)[:, :, None])


def _stack_masks(masks: Sequence[Bools], weights: Tensor) -> Tensor:
    """Return [row, span, key position], as wide as `weights`."""
    stacked = np.zeros((len(masks), len(masks[0]), width := weights.shape[-1]), np.float32)
    for row, mask in zip(stacked, masks, strict=True):
        row[:, : mask.shape[1]] = mask[:, :width]
    return upload(stacked, weights.device)
