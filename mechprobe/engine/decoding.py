"""The next token's logits for a batch of growing answers, on any path."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mechprobe.arrays import Bools, Ints
from mechprobe.engine.backends.cached import pad_paths
from mechprobe.engine.backends.packed import KeyValueCache
from mechprobe.engine.devices import CPU, select_rows, upload
from mechprobe.engine.engine import Engine
from mechprobe.engine.job import HEAD_SITES, LOGITS, PATTERN, STREAM_SITES, Edit, Job, Observer, Path
from mechprobe.engine.kernels.attention import Softmax, compute_attention, create_mask
from mechprobe.engine.kernels.matvec import can_compile_matvec
from mechprobe.engine.prefix_tree import PrefixTree
from mechprobe.engine.self_test import are_rows_close
from mechprobe.errors import MechprobeError
from mechprobe.text.prompts import Encoded, Span, covers_response

_MIN_COMPILED_D_MODEL = 2048


class Steering(NamedTuple):
    """The edits in force, and the span that each acts on."""

    edits: tuple[Edit, ...] = ()
    spans: tuple[Span, ...] = ()

    def get_columns(self, prompt: Encoded) -> tuple[int, ...]:
        """Return what each edit's column holds where it acts on `prompt`."""
        index, count = prompt.call_position
        for variants in (edit.prompt_variants for edit in self.edits):
            if variants is not None and len(variants) != count:
                raise MechprobeError(
                    f"There are {count} prompts and {len(variants)} strengths; give one for each prompt."
                )
        return tuple(1 if edit.prompt_variants is None else 1 + int(edit.prompt_variants[index]) for edit in self.edits)

    def get_response_columns(self, prompt: Encoded) -> tuple[int, ...]:
        """Return the edits' columns at the tokens that follow `prompt`."""
        return tuple(
            value * covers_response(span) for value, span in zip(self.get_columns(prompt), self.spans, strict=True)
        )


@dataclass(frozen=True)
class Batch:
    """The answers that a decoder extends together."""

    tree: PrefixTree  # of the prompts
    prompt_indices: Ints  # [answer], the sequence of `tree` that it continues
    max_tokens: int
    edits: Sequence[Edit]
    response_columns: Ints  # [answer, edit]
    prompt_observers: Sequence[Observer] = ()
    # Returns the observers of a step, for the nodes of the active answers' last tokens.
    create_observers: Callable[[Ints], Sequence[Observer]] = lambda nodes: ()
    observed_sites: frozenset[str] = frozenset()

    def create_step_job(self, nodes: Ints) -> tuple[Job, _NextTokenLogits]:
        return Job(self.edits, [observer := _NextTokenLogits(nodes), *self.create_observers(nodes)]), observer

    def create_prompt_job(self) -> tuple[Job, _NextTokenLogits]:
        return Job(
            self.edits, [observer := _NextTokenLogits(self.tree.leaves[self.prompt_indices]), *self.prompt_observers]
        ), observer

    def build_last_rows(self, active: Ints, answers: list[list[int]]) -> Ints:
        return build_response_rows([answers[row][-1] for row in active], self.response_columns[active])


class _NextTokenLogits:
    """Reads the logits at some nodes, which may repeat."""

    site = LOGITS
    layers: Sequence[int] = (0,)

    def __init__(self, nodes: Ints) -> None:
        self.nodes, self._inverse = np.unique(nodes, return_inverse=True)
        self._parts: list[Tensor] = []

    def create_callback(self, nodes: Ints) -> Callable[[Any, int], None] | None:
        rows = np.flatnonzero(np.isin(nodes, self.nodes))
        return (lambda logits, layer: self._parts.append(logits.compute_rows(rows))) if len(rows) else None

    def reset(self) -> None:
        self._parts.clear()

    def get_logits(self) -> Tensor:
        is_in_order = len(self._parts) == 1 and np.array_equal(self._inverse, np.arange(len(self.nodes)))
        return self._parts[0] if is_in_order else select_rows(torch.cat(self._parts), self._inverse)


class PlainDecoder:
    """Runs each whole sequence again for every token."""

    def __init__(self, engine: Engine, batch: Batch) -> None:
        self.engine, self.batch = engine, batch
        self.prefixes = [batch.tree.rows[batch.tree.get_path(leaf)] for leaf in batch.tree.leaves]

    def compute_logits(self, active: Ints, answers: list[list[int]], step: int) -> Tensor:
        batch = self.batch
        rows = [build_response_rows(answers[row], batch.response_columns[row]) for row in active]
        branches = list(zip(batch.prompt_indices[active], rows, strict=True))
        tree = PrefixTree.build(self.prefixes, branches, share=False) if step else batch.tree
        job, observer = batch.create_step_job(tree.leaves) if step else batch.create_prompt_job()
        self.engine.run(tree, job, "plain")
        return observer.get_logits()


class CachedDecoder:
    """Each answer has a row of the model's own cache. Prompts are padded at the left, and each is computed once."""

    def __init__(self, engine: Engine, batch: Batch) -> None:
        self.engine, self.batch = engine, batch
        self.backend = engine.create_cached_backend(may_compile=_should_compile(engine, batch))
        nodes, is_unpadded = pad_paths([batch.tree.get_path(leaf) for leaf in batch.tree.leaves], left=True)
        distinct, first_indices = np.unique(nodes[is_unpadded], return_index=True)
        job, self.first_logits = batch.create_prompt_job()
        observed_rows = np.flatnonzero(is_unpadded)[first_indices]
        past = self.backend.run_pass(job, batch.tree.rows[nodes], distinct, observed_rows, None, is_unpadded)
        engine.token_count += int(is_unpadded.sum())
        self.past = self.backend.select_cache_rows(past, batch.prompt_indices)
        self.is_unpadded = is_unpadded[batch.prompt_indices]
        self.active: Ints = np.arange(len(batch.prompt_indices))

    def compute_logits(self, active: Ints, answers: list[list[int]], step: int) -> Tensor:
        if step == 0:
            return self.first_logits.get_logits()
        if len(active) < len(self.active):
            kept_rows = np.searchsorted(self.active, active)
            self.past = self.backend.select_cache_rows(self.past, kept_rows)
            self.is_unpadded, self.active = self.is_unpadded[kept_rows], active
        self.is_unpadded = np.pad(self.is_unpadded, ((0, 0), (0, 1)), constant_values=True)
        job, observer = self.batch.create_step_job(nodes := np.arange(len(active)))
        rows = self.batch.build_last_rows(active, answers)[:, None]
        self.past = self.backend.run_pass(job, rows, nodes, nodes, self.past, self.is_unpadded)
        self.engine.token_count += len(active)
        return observer.get_logits()


class PackedDecoder:
    """Each prompt has one cache: its own keys, then for each step one slot for each of its answers, the siblings."""

    def __init__(self, engine: Engine, batch: Batch) -> None:
        self.engine, self.batch = engine, batch
        tree, prompt_indices = batch.tree, batch.prompt_indices
        job, self.first_logits = batch.create_prompt_job()
        sites = job.list_sites() | batch.observed_sites
        self.backend = engine.create_packed_backend(sites, may_compile=_should_compile(engine, batch))
        engine.run(tree, job, "packed", kv_cache=(kv_cache := KeyValueCache.create(tree)))
        self.prompt_lengths = tree.depth[tree.leaves] + 1
        self.sibling_indices = np.arange(len(prompt_indices)) - np.searchsorted(prompt_indices, prompt_indices)
        self.sibling_count = int(self.sibling_indices.max()) + 1
        self.first_slot = int(self.prompt_lengths.max())
        positions = np.minimum(np.arange(self.first_slot), self.prompt_lengths[:, None] - 1)
        nodes = tree.find_ancestors(tree.leaves[:, None], positions)
        self.caches: dict[tuple[int, str], Tensor] = {}  # [prompt, kv_head, slot, d]
        tensors = {(layer, kind): x for kind, own in kv_cache._asdict().items() for layer, x in own.values.items()}
        for (device, dtype, head_count, d_head), group in groupby(tensors, lambda key: _get_layout(tensors[key])):
            keys = list(group)
            # One large block goes back to the system when it is freed, and many small ones would not.
            shape = (len(keys), len(nodes), head_count, self.first_slot + self.sibling_count * batch.max_tokens, d_head)
            for key, layer_cache in zip(keys, torch.zeros(shape, device=device, dtype=dtype), strict=True):
                layer_cache[:, :, : self.first_slot] = select_rows(tensors[key], nodes).transpose(1, 2)
                self.caches[key] = layer_cache

    def compute_logits(self, active: Ints, answers: list[list[int]], step: int) -> Tensor:
        if step == 0:
            return self.first_logits.get_logits()
        rows = self.batch.build_last_rows(active, answers)
        job, observer = self.batch.create_step_job(nodes := np.arange(len(active)))
        prompt_indices = self.batch.prompt_indices[active]
        attention = _StepAttention(self, step, np.stack([prompt_indices, self.sibling_indices[active]]))
        positions = self.prompt_lengths[prompt_indices] + step - 1
        self.backend.run_pass(rows[:, 0], positions, attention, job.build_hooks(nodes, rows))
        self.engine.token_count += len(active)
        return observer.get_logits()

    def compute_visibility(self, step: int, window: int | None) -> Bools:
        """Return [prompt, sibling, slot]."""
        slots, lengths = np.arange(self.first_slot + self.sibling_count * step), self.prompt_lengths[:, None, None]
        is_prompt, (slot_steps, siblings) = (
            slots < self.first_slot,
            np.divmod(slots - self.first_slot, self.sibling_count),
        )
        is_visible = np.where(is_prompt, slots < lengths, siblings == np.arange(self.sibling_count)[:, None])
        if window is not None:
            is_visible &= lengths + step - 1 - np.where(is_prompt, slots, lengths + slot_steps) < window
        return is_visible


class _StepAttention:
    """The attention of one decoding step. While all answers are active, rows map to slots by a reshape."""

    def __init__(self, decoder: PackedDecoder, step: int, indices: Ints) -> None:
        """`indices` is [2, row]: each row's prompt and its number among the siblings."""
        self._decoder, self._step = decoder, step
        self._grid_shape = len(decoder.prompt_lengths), decoder.sibling_count
        self._is_dense = indices.shape[1] == prod(self._grid_shape)
        self._upload_indices = cache(lambda device: tuple(upload(indices, device)))
        self._slot_count = decoder.first_slot + decoder.sibling_count * step
        self._masks: dict[tuple[int | None, torch.device, int], Tensor] = {}

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, softmax: Softmax) -> Tensor:
        prompt_count, sibling_count = self._grid_shape
        keys, values = (self._decoder.caches[layer, kind][:, :, : self._slot_count] for kind in KeyValueCache._fields)
        for layer_cache, x in ((keys, k), (values, v)):
            self._scatter_rows(x, layer_cache[:, :, -sibling_count:])
        if self._is_dense:
            queries = q.unflatten(1, self._grid_shape).transpose(0, 1)
        else:
            self._scatter_rows(q, queries := q.new_zeros(prompt_count, len(q), sibling_count, *q.shape[2:]))
        if softmax.sinks is not None:
            softmax = softmax._replace(sinks=softmax.sinks.repeat(prompt_count, 1))
        mask = self._get_mask(self._decoder.backend.clone.windows[layer], q)
        output = compute_attention(queries.flatten(0, 1), keys.flatten(0, 1), values.flatten(0, 1), mask, softmax)
        grid = output.unflatten(0, (prompt_count, -1)).transpose(1, 2)  # [prompt, sibling, kv_head, group, d]
        return (grid.flatten(0, 1) if self._is_dense else grid[self._upload_indices(q.device)]).transpose(0, 1)

    def _scatter_rows(self, x: Tensor, target: Tensor) -> None:
        """Write `x` [kv_head, row, ...] into `target` [prompt, kv_head, sibling, ...]."""
        if self._is_dense:
            target.copy_(x.unflatten(1, self._grid_shape).transpose(0, 1))
        else:
            target.transpose(1, 2)[self._upload_indices(x.device)] = x.transpose(0, 1)

    def _get_mask(self, window: int | None, q: Tensor) -> Tensor:
        if (key := (window, q.device, len(q))) not in self._masks:
            self._masks[key] = create_mask(self._decoder.compute_visibility(self._step, window).repeat(len(q), 0), q)
        return self._masks[key]


DECODERS: dict[Path, type[PlainDecoder | CachedDecoder | PackedDecoder]] = {
    "plain": PlainDecoder,
    "cached": CachedDecoder,
    "packed": PackedDecoder,
}


def _get_layout(x: Tensor) -> tuple[torch.device, torch.dtype, int, int]:
    return x.device, x.dtype, x.shape[1], x.shape[2]


def _should_compile(engine: Engine, batch: Batch) -> bool:
    """The compiled kernel takes one row and half-precision weights. Small models decode faster than it compiles."""
    if engine.device != CPU or engine.config.dtype != torch.float32 or len(batch.prompt_indices) > 1:
        return False
    weight = engine.get_unembedding().weight
    return weight.dtype != torch.float32 and weight.shape[1] >= _MIN_COMPILED_D_MODEL and can_compile_matvec()


def select_decoding_path(engine: Engine, sites: set[str], length: int) -> Path:
    """A model's cache may take one token at a time and no more, so decoding has a self-test of its own."""
    if PATTERN in sites:
        return "plain"
    if not engine.find_unpackable_reason(sites):
        return "packed"
    has_cached_sites = sites <= {*STREAM_SITES, *HEAD_SITES} or engine.select_path(sites, length) == "cached"
    if not (engine.may_cache(length) and has_cached_sites):
        return "plain"
    return "plain" if engine.run_self_test("cached sampling", partial(_check_cached_decoder, engine)) else "cached"


def _check_cached_decoder(engine: Engine) -> bool:
    """Decode three answers to two prompts of different lengths. One answer ends early."""
    tokens = np.random.default_rng(0).integers(engine.shape.d_vocab, size=(14, 1), dtype=np.int32)
    tree = PrefixTree.build([tokens[:5], tokens[5:8]], [(0, tokens[:0]), (1, tokens[:0])], share=False)
    answers = tokens[8:].reshape(3, 2)
    logits = []
    for decoder_class in (CachedDecoder, PlainDecoder):
        decoder = decoder_class(engine, Batch(tree, np.array([0, 1, 1]), 3, (), np.zeros((3, 0), int)))
        steps = enumerate(np.array(active) for active in ([0, 1, 2], [0, 1, 2], [0, 2]))
        logits.append([decoder.compute_logits(active, answers[:, :step].tolist(), step) for step, active in steps])
    return are_rows_close(*logits)


def build_response_rows(tokens: Sequence[int] | Ints, columns: Sequence[int] | Ints) -> Ints:
    """`columns` has the edits' columns, for all tokens or for each."""
    rows = np.empty((len(tokens), 1 + np.shape(columns)[-1]), np.int32)
    rows[:, 0] = tokens
    rows[:, 1:] = columns
    return rows
