"""Sweeps: one baseline run, and many edited runs that branch from it where and when they first differ."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from mechprobe.arrays import Ints
from mechprobe.engine import (
    LOGITS,
    ActivationCache,
    Edit,
    Job,
    KeyValueCache,
    Observer,
    Path,
    PrefixTree,
    Resume,
    create_activation_cache,
)
from mechprobe.errors import NotFiniteError
from mechprobe.models.loaded import LoadedModel
from mechprobe.text.prompts import Encoded
from mechprobe.toolkit.readouts.collector import Collector, add_weighted, pad_to_shape
from mechprobe.toolkit.readouts.request import Request, Resolved, longest_of
from mechprobe.toolkit.readouts.terms import Points

_KEPT_BYTES = 2**31  # what one baseline may hold of keys, values and activations, on a CPU
_GPU_MEMORY_FRACTION = 0.3  # or of an accelerator's free memory


class EditAt(NamedTuple):
    """Where an edit acts in one sequence, and with which arguments."""

    positions: Ints
    arguments: tuple[Ints | int, ...]  # each is one value, or one for each position


type Edited = Mapping[int, EditAt]  # one cell of a sweep, by sequence


class _Variant(NamedTuple):
    """One sequence as one cell edits it."""

    cell: int
    sequence: int
    first_edited: int
    rows: Ints


def iterate_groups_by_memory(
    model: LoadedModel,
    sides: Sequence[Sequence[Encoded]],
    resolved: Mapping[str, Resolved],
    extra_tokens: Ints | int = 0,
) -> Iterator[range]:
    """Runs of consecutive prompts whose baseline fits in memory, beside `extra_tokens` for each prompt."""
    free_bytes = model.engine.get_free_bytes()
    limit = (_KEPT_BYTES if free_bytes is None else int(_GPU_MEMORY_FRACTION * free_bytes)) // (
        16 * model.n_layers * model.d_model
    )
    sizes = np.zeros(len(sides[0]), int) + extra_tokens
    for reading in resolved.values():
        np.add.at(
            sizes, [term.prompt for term in reading.terms], [len(t.continuation) * len(sides) for t in reading.terms]
        )
    start = held = 0
    for index, size in enumerate(sizes):
        fresh = sum(len(side[index]) - _shared(side[index], side[index - 1]) * (index > start) for side in sides)
        if index > start and held + size + fresh > limit:
            yield range(start, index)
            start = index
            held = 0
            fresh = sum(len(side[index]) for side in sides)
        held += size + fresh
    yield range(start, len(sizes))


def _shared(a: Encoded, b: Encoded) -> int:
    size = min(len(a), len(b))
    return int(np.cumprod(a.ids[:size] == b.ids[:size]).sum())


class Baseline:
    """Runs `targets` and `sources` unedited, and keeps what branches from the targets need.

    `sites` has the layers that will be edited at each site. `resolved` is resolved against the targets followed by the
    sources. Each of the targets' continuations also follows the paired source, so that activations can be copied at
    those positions too.
    """

    def __init__(
        self,
        model: LoadedModel,
        targets: Sequence[Encoded],
        sources: Sequence[Encoded],
        resolved: Mapping[str, Resolved],
        sites: Mapping[str, Sequence[int]],
        *,
        first: int,
        plain: bool = False,
    ) -> None:
        self.model = model
        self.resolved = resolved
        self.n_targets = len(targets)
        self.first = first  # the index of the first target among all of the sweep's
        all_sites = *sites, *(reading.readout.site for reading in resolved.values())
        self.path: Path = (
            "plain" if plain else model.path(*all_sites, length=longest_of([*targets, *sources], resolved))
        )
        self.request = request = Request(model, [*targets, *sources], path=self.path)
        points = {name: request.points(reading) for name, reading in resolved.items()}
        of_targets = {index: key for key, index in request.sequences.items() if key.prompt < len(targets)}
        paired = request.pair_sequences(len(targets)) if sources else {}
        self.tree = tree = request.tree()
        self.prompt_of = {index: prompt for index, (prompt, _) in of_targets.items()}
        self.paths = {index: tree.get_path(tree.leaves[index]) for index in of_targets}
        self.source_paths = {index: tree.get_path(tree.leaves[other]) for index, other in paired.items()}

        self.kept = {
            site: create_activation_cache(site, layers if sources else (), len(tree)) for site, layers in sites.items()
        }
        entry_layers = sorted({layer for layers in sites.values() for layer in layers})
        self._states = ActivationCache(
            "resid_post" if list(sites) == ["resid_post"] else "resid_pre", entry_layers, len(tree)
        )
        self._kv_cache = KeyValueCache.create(tree) if self.path == "packed" else None
        collectors = {
            name: Collector.of_tree(
                resolved[name],
                replace(its_points, slot=np.arange(len(its_points)), weight=np.ones(len(its_points))),
                tree,
                len(its_points),
            )
            for name, its_points in points.items()
        }
        job = Job(
            request.edits,
            [*self.kept.values(), *collectors.values()],
            pre_edit_observers=[self._states] if self._kv_cache else [],
        )
        self.tokens = model.engine.run(tree, job, self.path, kv_cache=self._kv_cache)

        self.sums: dict[str, Tensor] = {}  # [slot, layer, *value]
        self.points: dict[str, Points] = {}  # the targets' only
        self._values: dict[str, Tensor] = {}  # [point, layer, *value]
        for name, collector in collectors.items():
            if collector.broken:
                self._refuse(min(collector.broken))
            values = collector.stacked()
            self.sums[name] = values.new_zeros(resolved[name].n_slots, *values.shape[1:])
            add_weighted(self.sums[name], points[name], values)
            mine = points[name].prompt < len(targets)
            self.points[name] = points[name][mine]
            self._values[name] = values[torch.from_numpy(mine)]

    def slots(self, name: str) -> int:
        """How many of a readout's slots are the targets'."""
        return self.n_targets * self.resolved[name].slots_per_prompt

    def branch(self, edits: Sequence[Edit], cells: Sequence[Edited]) -> dict[str, Tensor]:
        """Each readout's sums [cell, slot, layer, *value] when the edits act as each cell says.

        All the edits act at the same positions, with the same arguments.
        """
        layer = min(min(edit.layers) for edit in edits)
        results = {
            name: sums[: self.slots(name)].repeat(len(cells), *[1] * (sums.ndim - 1))
            for name, sums in self.sums.items()
        }
        later = [
            n for n, reading in self.resolved.items() if reading.readout.site == LOGITS or max(reading.layers) >= layer
        ]
        if variants := self._variants(cells, later, len(edits)):
            tree = self._tree_of(variants)
            changed = {name: self._changed_points(name, variants) for name in later}
            collectors = {
                name: Collector.of_tree(self.resolved[name], points, tree, len(results[name]))
                for name, (points, _) in changed.items()
            }
            self._run(tree, variants, edits, list(collectors.values()))
            for name, (points, original) in changed.items():
                if broken := collectors[name].broken:
                    self._refuse(min(broken), f" once layer {layer} is edited")
                # Hooks that the branch skipped keep the baseline's values; the others swap old for new.
                for index, seen in enumerate(self.resolved[name].layers):
                    if (new := collectors[name].sums.get(seen)) is not None:
                        new = pad_to_shape(new, results[name][:, index].shape)
                        old = torch.zeros_like(new)
                        add_weighted(old, points, self._values[name][original, index])
                        results[name][:, index] += new - old
        return {name: sums.unflatten(0, (len(cells), -1)) for name, sums in results.items()}

    def watch(
        self, edit: Edit, cells: Sequence[Edited], sites: Mapping[str, Sequence[int]]
    ) -> tuple[dict[str, ActivationCache], list[dict[int, EditAt]]]:
        """Keep activations under an edit. Also gives each cell's changed positions, with their nodes in the keepers."""
        changed: list[dict[int, EditAt]] = [{} for _ in cells]
        if not (variants := self._variants(cells, list(self.resolved), 1)):
            return {}, changed
        tree = self._tree_of(variants)
        caches = {site: ActivationCache(site, layers, len(tree)) for site, layers in sites.items()}
        self._run(tree, variants, [edit], list(caches.values()))
        for variant, leaf in zip(variants, tree.leaves, strict=True):
            nodes = tree.get_path(leaf)[variant.first_edited :]
            changed[variant.cell][variant.sequence] = EditAt(variant.first_edited + np.arange(len(nodes)), (nodes,))
        return caches, changed

    def positions_read(self, sequence: int) -> Ints:
        return np.unique(
            np.concatenate([points.position[points.sequence == sequence] for points in self.points.values()])
        )

    def _tree_of(self, variants: list[_Variant]) -> PrefixTree:
        stems = [variant.rows for variant in variants]
        return PrefixTree.build(stems, [(i, stem[:0]) for i, stem in enumerate(stems)], share=self.request.shares)

    def _run(
        self, tree: PrefixTree, variants: list[_Variant], edits: Sequence[Edit], observers: Sequence[Observer]
    ) -> None:
        layer = min(min(edit.layers) for edit in edits)
        resume = self._kv_cache and Resume(
            *self._lineage(tree, variants),
            self._kv_cache,
            self._states,
            layer if self.model.engine.can_skip_layers() else None,
        )
        job = Job([*self.request.edits, *edits], observers)
        self.tokens += self.model.engine.run(tree, job, self.path, resume=resume)

    def _refuse(self, prompt: int, when: str = "") -> NoReturn:
        side, index = ("prompt", prompt) if prompt < self.n_targets else ("source", prompt - self.n_targets)
        excerpt = self.request.prompts[prompt].excerpt()
        raise NotFiniteError(f"{side} {self.first + index}{when}, {excerpt}", [self.first + index])

    def _variants(self, cells: Sequence[Edited], names: Sequence[str], n_edits: int) -> list[_Variant]:
        """The edited sequences that some readout can notice."""
        last_read = np.full(len(self.tree.leaves), -1)
        for name in names:
            np.maximum.at(last_read, self.points[name].sequence, self.points[name].position)
        variants = []
        for cell, edited in enumerate(cells):
            for sequence, (positions, arguments) in edited.items():
                if len(positions) and (first := int(positions.min())) <= last_read[sequence]:
                    columns = np.zeros((1 + len(arguments), len(self.paths[sequence])), np.int32)
                    for column, value in zip(columns, (True, *arguments), strict=True):
                        column[positions] = value
                    rows = np.hstack([self.tree.rows[self.paths[sequence]], *[columns.T] * n_edits])
                    needed = rows[: last_read[sequence] + 1] if self.request.shares else rows
                    variants.append(_Variant(cell, sequence, first, needed))
        return variants

    def _lineage(self, tree: PrefixTree, variants: list[_Variant]) -> tuple[Ints, Ints]:
        """For each node of the variants' tree: whether an edit reaches it, and its node in the baseline."""
        live, origin = np.zeros(len(tree), int), np.zeros(len(tree), int)
        for variant, leaf in zip(variants, tree.leaves, strict=True):
            path = tree.get_path(leaf)
            live[path[variant.first_edited :]] = 1
            origin[path] = self.paths[variant.sequence][: len(path)]
        return live, origin

    def _changed_points(self, name: str, variants: list[_Variant]) -> tuple[Points, Ints]:
        """The points at or after each variant's first edit, and which of the baseline's points each one is."""
        points = self.points[name]
        of_sequence = {sequence: np.flatnonzero(points.sequence == sequence) for sequence in self.paths}
        found = [(indices := of_sequence[v.sequence])[points.position[indices] >= v.first_edited] for v in variants]
        original = np.concatenate(found)
        variant = np.repeat(np.arange(len(found)), [len(indices) for indices in found])
        cell = np.array([edited.cell for edited in variants])[variant]
        slot = cell * self.slots(name) + points.slot[original]  # every cell has slots of its own
        return replace(points[original], sequence=variant, slot=slot), original
