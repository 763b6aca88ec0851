"""From prompts and readouts to a tree, and from a readout's sums to its result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mechprobe.arrays import Ints
from mechprobe.engine import GIB, LOGITS, Path, PrefixTree, Steering, build_response_rows, require_free_memory
from mechprobe.errors import MechprobeError
from mechprobe.models.loaded import LoadedModel
from mechprobe.text.prompts import Encoded, covers_response, get_groups, names_first_token
from mechprobe.tidy import Axes
from mechprobe.toolkit.readouts.readouts import Readout
from mechprobe.toolkit.readouts.terms import Points, Term


class TokensRead(NamedTuple):
    """Both are [prompt, pos] or [prompt, answer, pos], padded with -1."""

    ids: Ints
    positions: Ints


@dataclass(frozen=True)
class Resolved:
    """One readout, resolved against the prompts and the model."""

    readout: Readout
    layers: Sequence[int]
    terms: list[Term]
    n_prompts: int
    columns: int
    places: int  # how many a per-token result has in each column; otherwise one
    groups: list[Any] | None = None  # of the prompts that it was resolved against

    @classmethod
    def of(cls, model: LoadedModel, prompts: Sequence[Encoded], name: str, readout: Readout) -> Resolved:
        readout = readout.bound(model)
        layers = [0] if readout.site == LOGITS else model.layers(readout.site, readout.layers)
        terms = list(readout.terms(prompts))
        if not terms:
            raise MechprobeError(f"The readout {name!r} has nothing to read.")
        if tails := {term.continuation for term in terms} - {()}:
            longest = max(len(prompts[term.prompt]) + len(term.continuation) for term in terms)
            model.check_tokens(np.fromiter(chain.from_iterable(tails), int), longest)
        places = max(term.first_index + len(term.positions) for term in terms) if readout.per_token else 1
        column_count = max(term.column for term in terms) + 1
        return cls(readout, layers, terms, len(prompts), column_count, places, get_groups(prompts))

    @property
    def n_slots(self) -> int:
        return self.n_prompts * self.slots_per_prompt

    @property
    def slots_per_prompt(self) -> int:
        return self.columns * self.places

    @cached_property
    def slots(self) -> Ints:
        """For each token read, the row of the flat result that it adds to."""
        sizes = np.array([len(term.positions) for term in self.terms], int)
        labels = np.array([(term.prompt, term.column, term.first_index) for term in self.terms], int).reshape(-1, 3)
        prompts, columns, first_places = np.repeat(labels, sizes, 0).T
        places = first_places + np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
        return np.ravel_multi_index(
            (prompts, columns, places * self.readout.per_token), (self.n_prompts, self.columns, self.places)
        )

    def tokens_read(self, prompts: Sequence[Encoded]) -> TokensRead:
        """Of a per-token result. A log-probability belongs to the token that is scored."""
        ids, positions = np.full((2, self.n_prompts, self.columns, self.places), -1)
        for term in (term for term in self.terms if not np.isnan(term.weight)):  # NaN marks an empty answer
            whole = np.concatenate([prompts[term.prompt].ids, term.continuation]).astype(int)
            places = np.concatenate([np.arange(term.first_index), term.positions + self.readout.scores_tokens])
            ids[term.prompt, term.column, : len(places)] = whole[places]
            positions[term.prompt, term.column, : len(places)] = places
        return TokensRead(ids, positions) if self.readout.column_axis else TokensRead(ids[:, 0], positions[:, 0])

    def select(self, prompts: range | Ints) -> Resolved:
        indices = {int(prompt): index for index, prompt in enumerate(prompts)}
        terms = [term._replace(prompt=indices[term.prompt]) for term in self.terms if term.prompt in indices]
        return replace(self, terms=terms, n_prompts=len(prompts))

    def __add__(self, other: Resolved) -> Resolved:
        """The same readout on this one's prompts and then the other's."""
        terms = [term._replace(prompt=term.prompt + self.n_prompts) for term in other.terms]
        return replace(self, terms=self.terms + terms, n_prompts=self.n_prompts + other.n_prompts)

    def finish(self, sums: Tensor, grid: Axes | None = None) -> tuple[Tensor, Axes]:
        """From [*grid, slot, layer, *value] to [prompt, *grid, column, pos, layer, *value], less the unused axes."""
        readout = self.readout
        n_grid = len(grid or {})
        values = sums.float()
        unread = np.ones(self.n_slots, bool)
        unread[self.slots] = False
        values.movedim(n_grid, 0)[torch.from_numpy(unread)] = torch.nan
        values = values.unflatten(n_grid, (self.n_prompts, self.columns, self.places)).movedim(n_grid, 0)
        axes: Axes = {"prompt": None, **(grid or {})}
        layer = None if readout.site == LOGITS else "layer"
        for name, labels in (
            (readout.column_axis, range(1, self.columns + 1) if readout.column_axis == "turn" else None),
            ("pos" if readout.per_token else None, None),
            (layer, self.layers),
        ):
            if name:
                axes[name] = labels
            else:
                values = values.squeeze(len(axes))
        n_inner = values.ndim - len(axes)  # the axes that `measure` adds
        names = [*readout.axes[:n_inner], *(f"axis_{i}" for i in range(len(readout.axes), n_inner))]
        if repeated := set(names) & set(axes):
            raise MechprobeError(f"The readout's axis {min(repeated)!r} is also an axis of this result. Rename it.")
        return values, axes | {
            name: readout.labels if index == readout.labelled_axis else None for index, name in enumerate(names)
        }


class _Sequence(NamedTuple):
    prompt: int
    continuation: tuple[int, ...]


class Request:
    """The sequences that some readouts need."""

    def __init__(self, model: LoadedModel, prompts: Sequence[Encoded], *, path: Path) -> None:
        self.model = model
        self.prompts = prompts
        self.path = path
        self.shares = path != "plain"
        self.edits, self.spans = model.steering
        self.sequences: dict[_Sequence, int] = {}

    def sequence(self, prompt: int, continuation: tuple[int, ...]) -> int:
        return self.sequences.setdefault(_Sequence(prompt, continuation), len(self.sequences))

    def points(self, resolved: Resolved, first: int = 0) -> Points:
        """For a readout of the prompts from `first` on."""
        terms, scores = resolved.terms, resolved.readout.scores_tokens
        stop = -1 if scores and self.shares else None  # an answer's last token predicts nothing that is read
        sequences = [self.sequence(first + term.prompt, term.continuation[:stop]) for term in terms]
        return Points.from_terms(terms, resolved.slots, sequences)

    def pair_sequences(self, target_count: int) -> dict[int, int]:
        """Add each continuation of the first `target_count` prompts to the paired source. Return those by target."""
        targets = [(key, index) for key, index in self.sequences.items() if key.prompt < target_count]
        return {index: self.sequence(prompt + target_count, tail) for (prompt, tail), index in targets}

    def tree(self) -> PrefixTree:
        """Rows have one column for each steering edit, marking the tokens that it acts on."""
        stems, spans, steering = [], self.spans, Steering(self.edits, self.spans)
        for prompt in self.prompts:
            rows = np.zeros((len(prompt), 1 + len(spans)), np.int32)
            rows[:, 0] = prompt.ids
            for column, (edit, span, value) in enumerate(
                zip(self.edits, spans, steering.get_columns(prompt), strict=True), start=1
            ):
                rows[prompt.positions(span), column] = value
                if edit.skips_first_token and (len(prompt) > 1 or covers_response(span)):
                    rows[0, column] = value * names_first_token(span, prompt)
            stems.append(rows)
        columns, build_rows = list(map(steering.get_response_columns, self.prompts)), cache(build_response_rows)
        branches = [(prompt, build_rows(tail, columns[prompt])) for prompt, tail in self.sequences]
        tree = PrefixTree.build(stems, branches, share=self.shares)
        self.model.check_tokens(tree.rows[:, 0], int(tree.depth.max(initial=0)) + 1)
        return tree


def resolve(
    model: LoadedModel,
    prompts: Sequence[Encoded],
    readouts: Mapping[str, Readout],
    *,
    reference: LoadedModel | None = None,
) -> dict[str, Resolved]:
    """A readout that `needs_reference` compares with the model `reference`, by default `model` without its edits."""
    if not isinstance(readouts, Mapping) or not readouts:
        raise MechprobeError("Give readouts as a dict from names to readouts, as in {'resid': mp.Activations()}.")
    resolved = {}
    for name, readout in readouts.items():
        if not isinstance(readout, Readout):
            raise MechprobeError(f"{name!r} must be a readout, such as mp.Activations(), not {readout!r}.")
        if readout.needs_reference:
            readout = readout.with_reference(reference or model.without_steering(), prompts)
        resolved[name] = Resolved.of(model, prompts, name, readout)
    return resolved


def longest_of(prompts: Sequence[Encoded], resolved: Mapping[str, Resolved]) -> int:
    """At least as many tokens as any sequence has."""
    tails = (len(term.continuation) for reading in resolved.values() for term in reading.terms)
    return max(map(len, prompts)) + max(tails, default=0)


def require_memory_for_readouts(model: LoadedModel, resolved: Mapping[str, Resolved], *, copies: int) -> None:
    """Refuse results that would not fit, before any work. A read holds two copies, and a sweep one for each cell."""
    size = 0
    for reading in resolved.values():
        bytes_per_value = 4 * copies * reading.n_slots * len(reading.layers)
        readout = reading.readout
        is_small = bytes_per_value * model.d_model < GIB  # a user's `measure` is then called only on real rows
        size += bytes_per_value * (
            readout.width(model) if is_small else readout.estimate_width(model, reading.layers[0])
        )
    require_result_memory(size)


def require_result_memory(size: int) -> None:
    remedy = "Take fewer prompts or layers at a time, or reduce the values in a readout of your own."
    require_free_memory(size, "The result", remedy)
