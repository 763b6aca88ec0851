"""Batched, seeded sampling. A prompt is computed once, however many answers are drawn from it."""

import zlib
from bisect import bisect
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechprobe.arrays import Ints, to_builtin
from mechprobe.engine import (
    CPU,
    DECODERS,
    MAX_SIBLINGS,
    Batch,
    Engine,
    Observer,
    Path,
    get_padding_limit,
    select_decoding_path,
    select_rows,
    upload,
)
from mechprobe.errors import MechprobeError, NotFiniteError
from mechprobe.figures.notebook import NotebookDisplay
from mechprobe.models.loaded import LoadedModel
from mechprobe.progress import Task
from mechprobe.text.pieces import decode_continuation
from mechprobe.text.prompts import Encoded
from mechprobe.toolkit.readouts.readouts import Readout, per_prompt
from mechprobe.toolkit.readouts.recording import Recorder
from mechprobe.toolkit.readouts.request import Request
from mechprobe.toolkit.readouts.results import Results

_SLOTS_PER_PASS_TOKEN = 16  # cached tokens allowed in a batch, for each token of the pass size
_HOST_SLOTS = 8192  # and at most, on a CPU
_GPU_MEMORY_FRACTION = 0.7  # of its free memory, that a batch may take
_TRIES_AT_ONCE = 12  # on an accelerator, where reading each one's outcome back would cost more than the rest do
_OUTSIDE = -1


@dataclass(frozen=True)
class Rule:
    samples: int
    max_tokens: int
    temperature: float
    top_p: float

    def __post_init__(self) -> None:
        if not (self.samples >= 1 and self.max_tokens >= 1 and self.temperature >= 0 and 0 < self.top_p <= 1):
            raise MechprobeError("Sampling needs samples >= 1, max_tokens >= 1, temperature >= 0 and 0 < top_p <= 1.")

    def draw(self, logits: Float[Tensor, "prompt d_vocab"], streams: Sequence[np.random.Generator]) -> Ints:
        """Exact nucleus sampling without a sort: draw from all tokens, and again if the draw is outside."""
        if self.temperature == 0:
            return logits.argmax(-1).cpu().numpy()
        probs = (logits / self.temperature).softmax(-1)
        chosen = np.zeros(len(probs), int)
        rows = np.arange(len(probs))
        n_tries = 1
        while len(rows):
            shares = 1 - np.array([streams[row].random(n_tries) for row in rows.tolist()])
            tries = []
            for share in upload(shares.T.astype(np.float32), probs.device):
                token = _token_at(probs, share)
                probs = probs.masked_fill_(probs <= probs.gather(1, token), 0)  # nothing less likely is inside either
                tries.append(torch.where(probs.sum(-1) < self.top_p, token[:, 0], _OUTSIDE))
            tokens = torch.stack(tries, 1).cpu().numpy()
            is_inside = (tokens != _OUTSIDE).any(1)
            first = (tokens != _OUTSIDE).argmax(1)
            chosen[rows] = tokens[np.arange(len(rows)), first]
            for row, unused in zip(rows[is_inside], n_tries - 1 - first[is_inside], strict=True):
                streams[row].bit_generator.advance(-int(unused))
            probs = select_rows(probs, np.flatnonzero(~is_inside))
            rows = rows[~is_inside]
            n_tries = 1 if probs.device == CPU else _TRIES_AT_ONCE
        return chosen


def _token_at(probs: Tensor, share: Tensor) -> Tensor:
    """[row, 1]: where each row's cumulative probability reaches that share of its total."""
    cumulative = probs.cumsum(-1)
    return torch.searchsorted(cumulative, share[:, None] * cumulative[:, -1:])


@dataclass(frozen=True, repr=False)
class Samples(Sequence[list[str]], NotebookDisplay):
    """`samples[i]` lists the texts drawn for prompt i. `ids` leaves out the end-of-turn token."""

    texts: list[list[str]]
    ids: list[list[list[int]]]
    finished: list[list[bool]]  # False where max_tokens cut the answer short
    results: Results | None = None  # of the readouts that `generate` was given

    def __getitem__(self, prompt: Any) -> Any:
        return self.texts[prompt]

    def __len__(self) -> int:
        return len(self.texts)

    def __repr__(self) -> str:
        return f"Samples({len(self)} prompts x {len(self[0])}; first: {self[0][0][:60]!r})"

    def _list_display_tables(self) -> Mapping[str, pd.DataFrame]:
        return {"samples": self.to_frame()}

    def select_prompts(self, prompts: slice) -> "Samples":
        """The samples of those prompts, without `results`."""
        return Samples(self.texts[prompts], self.ids[prompts], self.finished[prompts])

    def to_frame(self) -> pd.DataFrame:
        """One row for each answer."""
        rows = [(i, j, text, self.finished[i][j]) for i, texts in enumerate(self) for j, text in enumerate(texts)]
        return pd.DataFrame(rows, columns=["prompt", "sample", "text", "finished"])


@dataclass(frozen=True)
class _Family:
    """Answers to one prompt that are drawn side by side."""

    index: int
    prompt: Encoded
    seeds: list[list[int]]  # each ends on the number of its sample
    keeps_step: bool  # with other prompts: each step then has random numbers of its own, however many the last used


def generate(
    model: LoadedModel,
    prompts: Sequence[Encoded],
    rule: Rule,
    seed: int | Sequence[int],
    streams: Sequence[int] | None = None,
    readouts: Mapping[str, Readout] | None = None,
) -> Samples:
    seed = to_builtin(seed)
    prompt_seeds = per_prompt(seed, prompts, "seeds") if isinstance(seed, Sequence) else [seed] * len(prompts)
    streams = None if streams is None else per_prompt(streams, prompts, "streams")
    longest = max(map(len, prompts)) + rule.max_tokens
    model.check_tokens(np.concatenate([p.ids for p in prompts]), longest)
    families = []
    seen = Counter[tuple[int, int]]()
    for index, prompt in enumerate(prompts):
        own_seed = int(prompt_seeds[index]) % 2**64
        label = zlib.crc32(prompt.ids.tobytes())
        stream = [label, seen[own_seed, label]] if streams is None else [int(streams[index]) % 2**64]
        seeds = [[own_seed, *stream, sample] for sample in range(rule.samples)]
        seen[own_seed, label] += 1
        families += [
            _Family(index, prompt, seeds[i : i + MAX_SIBLINGS], streams is not None)
            for i in range(0, rule.samples, MAX_SIBLINGS)
        ]
    families.sort(key=lambda family: -len(family.prompt))
    recorder = None if readouts is None else Recorder(model, prompts, readouts, rule.samples, rule.max_tokens)
    sites = {*(edit.site for edit in model.steering.edits), *(recorder.sites if recorder else ())}
    path, initial_token_count = select_decoding_path(model.engine, sites, longest), model.engine.token_count
    stops = _stop_tokens(model)
    ids: list[list[list[int]]] = [[] for _ in prompts]

    def next_batch() -> int:
        batch = families[: _batch_size(model.engine, len(families[0].prompt), rule, path)]
        if len(batch[0].prompt) + rule.max_tokens > get_padding_limit(model.engine.hooked):
            batch = [family for family in batch if len(family.prompt) == len(batch[0].prompt)]
        task.step(len(batch))
        with Task("sampling", 1) as steps:
            answers = iter(_sample(model, batch, rule, stops, path, steps, recorder))
        for family in batch:
            ids[family.index] += [next(answers) for _ in family.seeds]
        return len(batch)

    with model.engine.activate(), Task("sampling", len(families)) as task:
        while families:
            del families[: model.engine.retry_on_out_of_memory(next_batch)]
    samples = Samples(
        texts=[
            [_decode_answer(model, prompts[index], answer) for answer in answers] for index, answers in enumerate(ids)
        ],
        ids=ids,
        finished=[[len(answer) < rule.max_tokens for answer in answers] for answers in ids],
    )
    results = (
        recorder.build_results(samples, path, model.engine.token_count - initial_token_count) if recorder else None
    )
    return replace(samples, results=results)


def _decode_answer(model: LoadedModel, prompt: Encoded, ids: list[int]) -> str:
    """A new message starts its own text. Any other answer continues the prompt, and keeps its leading space."""
    if model.tokenizer is None:
        return ""
    if prompt.awaits_answer:
        return str(model.tokenizer.decode(ids, skip_special_tokens=True))
    return decode_continuation(model.tokenizer, ids, skip_special_tokens=True)


def _batch_size(engine: Engine, length: int, rule: Rule, path: Path) -> int:
    """In families whose prompts have up to that length. On the cached path, each answer has a copy of its prompt."""
    samples = min(rule.samples, MAX_SIBLINGS)
    held = length if path == "packed" else length * samples
    limits = [engine.config.pass_size // samples]
    if (free_bytes := engine.get_free_bytes()) is None:
        limits.append(
            min(_HOST_SLOTS, engine.config.pass_size * _SLOTS_PER_PASS_TOKEN) // (length + samples * rule.max_tokens)
        )
    else:

        def needs(count: int) -> int:
            return engine.shape.estimate_sampling_bytes(count, held, samples, rule.max_tokens, engine.config.pass_size)

        limits.append(bisect(range(1, limits[0] + 1), _GPU_MEMORY_FRACTION * free_bytes, key=needs))
    return max(1, min(limits))


def _stop_tokens(model: LoadedModel) -> set[int]:
    settings = getattr(getattr(model.engine.hooked, "original_model", None), "generation_config", None)
    named = [getattr(source, "eos_token_id", None) for source in (settings, model.tokenizer)]
    stops = {int(token) for tokens in named if tokens is not None for token in np.atleast_1d(tokens)}
    return stops | model.renderer.end_of_turn


def _sample(
    model: LoadedModel,
    batch: Sequence[_Family],
    rule: Rule,
    stops: set[int],
    path: Path,
    task: Task,
    recorder: Recorder | None,
) -> list[list[int]]:
    request = Request(model, [family.prompt for family in batch], path=path)
    for index in range(len(batch)):
        request.sequence(index, ())
    seeds = [seed for family in batch for seed in family.seeds]
    streams = [np.random.default_rng(seed) for seed in seeds]
    owner = np.repeat(np.arange(len(batch)), [len(family.seeds) for family in batch])
    answers: list[list[int]] = [[] for _ in owner]
    task.total = (prompt_token_count := sum(len(family.prompt) for family in batch)) + len(owner) * rule.max_tokens
    task.step(prompt_token_count)
    active = np.arange(len(owner))
    columns = np.array([model.steering.get_response_columns(family.prompt) for family in batch], int)[owner]
    decoding = Batch(tree := request.tree(), owner, rule.max_tokens, model.steering.edits, columns)
    if recorder:

        def observe_step(nodes: Ints) -> Sequence[Observer]:
            families = [(row, batch[int(owner[row])]) for row in active]
            keys = [(own.index, seeds[row][-1], len(own.prompt) + len(answers[row]) - 1) for row, own in families]
            return recorder.observe_step(keys, nodes)

        observers = recorder.observe_prompts(tree, [family.index for family in batch])
        decoding = replace(
            decoding, prompt_observers=observers, create_observers=observe_step, observed_sites=recorder.sites
        )
    decoder = DECODERS[path](model.engine, decoding)
    for step in range(rule.max_tokens):
        task.step(len(owner))
        logits = decoder.compute_logits(active, answers, step)
        if not (finite := logits.amax(-1).isfinite().cpu()).all():
            family = batch[int(owner[active[int(finite.int().argmin())]])]
            raise NotFiniteError(f"prompt {family.index}, {family.prompt.excerpt()}", [family.index])
        step_streams = [
            np.random.default_rng([*seeds[row], step]) if batch[0].keeps_step else streams[row] for row in active
        ]
        tokens = rule.draw(logits, step_streams)
        going = np.array([token not in stops for token in tokens])
        active = active[going]
        for row, token in zip(active, tokens[going], strict=True):
            answers[row].append(int(token))
        if not len(active):
            break
    if recorder:
        if len(active) and recorder.reads_responses:  # the last token of an answer that was cut short
            decoder.compute_logits(active, answers, rule.max_tokens)
        recorder.store_values()
    return answers
