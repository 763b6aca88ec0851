"""Taking readouts from the passes of `generate`, whose tokens are known only afterwards."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mechprobe.arrays import Ints
from mechprobe.engine import Path, PrefixTree
from mechprobe.models.loaded import LoadedModel
from mechprobe.text.prompts import Encoded
from mechprobe.toolkit.readouts.collector import Collector, add_weighted
from mechprobe.toolkit.readouts.read import build_results
from mechprobe.toolkit.readouts.readouts import Readout
from mechprobe.toolkit.readouts.request import Resolved, require_memory_for_readouts, resolve
from mechprobe.toolkit.readouts.results import Results
from mechprobe.toolkit.readouts.terms import Points, Term

_PROMPT = -1  # in place of a sample's number, for a token of the prompt


class Recorder:
    """Keeps each readout's value at single tokens, by (prompt, sample, position), and weighs them at the end."""

    def __init__(
        self,
        model: LoadedModel,
        prompts: Sequence[Encoded],
        readouts: Mapping[str, Readout],
        sample_count: int,
        max_tokens: int,
    ) -> None:
        self._model, self._prompts, self._readouts = model, prompts, readouts
        longest = SimpleNamespace(ids=[[[0] * max_tokens] * sample_count] * len(prompts))
        self._planned = self._resolve_readouts(longest)
        require_memory_for_readouts(model, self._planned, copies=3)
        self._prompt_positions: dict[str, dict[int, Ints]] = {name: {} for name in readouts}
        for name, reading in self._planned.items():
            by_prompt = defaultdict(list)
            for term in reading.terms:
                last = len(prompts[term.prompt]) - 1  # which also stands in for an empty answer
                by_prompt[term.prompt].append(np.minimum(term.positions, last))
            self._prompt_positions[name] = {index: np.unique(np.concatenate(own)) for index, own in by_prompt.items()}
        self._response_readouts = [name for name, own in self._planned.items() if own.terms[0].continuation]
        self._pending: list[tuple[str, list[tuple[int, int, int]], Collector]] = []
        self._values: dict[str, dict[tuple[int, int, int], Tensor]] = {name: {} for name in readouts}
        self._broken_prompts: set[int] = set()

    @property
    def sites(self) -> frozenset[str]:
        return frozenset(reading.readout.site for reading in self._planned.values())

    @property
    def reads_responses(self) -> bool:
        return bool(self._response_readouts)

    def observe_prompts(self, tree: PrefixTree, prompt_indices: Sequence[int]) -> list[Collector]:
        """`prompt_indices` has the prompt of each of the tree's sequences."""
        self._pending.clear()  # of a batch that ran out of memory
        collectors = []
        for name, by_prompt in self._prompt_positions.items():
            tokens = [
                (leaf, index, position)
                for leaf, index in zip(tree.leaves, prompt_indices, strict=True)
                for position in by_prompt.get(index, ())
            ]
            if tokens:
                leaves, indices, positions = np.array(tokens).T
                keys = [(index, _PROMPT, position) for index, position in zip(indices, positions, strict=True)]
                collectors.append(self._create_collector(name, keys, tree.find_ancestors(leaves, positions)))
        return collectors

    def observe_step(self, keys: list[tuple[int, int, int]], nodes: Ints) -> list[Collector]:
        return [self._create_collector(name, keys, nodes) for name in self._response_readouts]

    def store_values(self) -> None:
        """Call this after a batch's last pass."""
        for name, keys, collector in self._pending:
            self._broken_prompts |= collector.broken
            self._values[name].update(zip(keys, collector.stacked(), strict=True))
        self._pending.clear()

    def build_results(self, samples: Any, path: Path, token_count: int) -> Results:
        resolved, sums = self._resolve_readouts(samples), {}
        for name, reading in resolved.items():
            values = torch.stack(
                [
                    self._values[name][term.prompt, self._get_sample(term, position), position]
                    for term in reading.terms
                    for position in term.positions.tolist()
                ]
            )
            sums[name] = values.new_zeros(reading.n_slots, *values.shape[1:])
            add_weighted(sums[name], Points.from_terms(reading.terms, reading.slots, [0] * len(reading.terms)), values)
        return build_results(self._model, self._prompts, resolved, sums, self._broken_prompts, path, token_count)

    def _get_sample(self, term: Term, position: int) -> int:
        return _PROMPT if position < len(self._prompts[term.prompt]) else term.column

    def _resolve_readouts(self, samples: Any) -> dict[str, Resolved]:
        readouts: Any = self._readouts
        if isinstance(readouts, Mapping):  # `resolve` refuses anything else
            readouts = {
                name: own.with_responses(samples) if isinstance(own, Readout) else own for name, own in readouts.items()
            }
        return resolve(self._model, self._prompts, readouts)

    def _create_collector(self, name: str, keys: list[tuple[int, int, int]], nodes: Ints) -> Collector:
        points = Points.from_terms([Term(0, 0, (), np.array([key[2] for key in keys]), 1.0)], np.arange(len(keys)), [0])
        collector = Collector(self._planned[name], replace(points, prompt=np.array(keys)[:, 0]), nodes, len(keys))
        self._pending.append((name, keys, collector))
        return collector
