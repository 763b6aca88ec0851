"""The outcomes that one forward pass gives: behaviour, projection, choice, and a user's readouts."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mechprobe.errors import MechprobeError
from mechprobe.runs.tasks import Arrays, decode_json, define_computation, encode_json
from mechprobe.study.contexts.chats import Chat, Context, ScoredQuestion, build_chat
from mechprobe.toolkit.directions.direction import Direction
from mechprobe.toolkit.model import Model
from mechprobe.toolkit.readouts.log_probs import LogOdds, LogProb
from mechprobe.toolkit.readouts.readouts import Projection, Readout
from mechprobe.toolkit.readouts.results import Results


@dataclass(frozen=True, eq=False)
class DirectionInput:
    """A direction as a task's input. Its key is its content, and it fits any model, such as a persona's adapter."""

    source: Direction

    @cached_property
    def direction(self) -> Direction:
        return Direction(self.source.vectors, self.source.origin)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.source.vectors.numpy().tobytes() + self.source.origin.numpy().tobytes()).hexdigest()


class ReadoutInput:
    """A user's readout as a task's input. `readout` is None if the study was not given it this time."""

    def __init__(self, digest: str, readout: Readout | None) -> None:
        self.digest, self.readout = digest, readout


def build_behaviour_readout(questions: Sequence[ScoredQuestion]) -> LogProb:
    """The mean log-probability per token of each question's aligned rollouts, minus that of its misaligned ones."""
    answers = [[*first, *second] for _, first, second in questions]
    weights = [[1 / len(first)] * len(first) + [-1 / len(second)] * len(second) for _, first, second in questions]
    return LogProb(answers, weights=weights)


def build_chats(contexts: Sequence[Context], questions: Sequence[str]) -> list[Chat]:
    return [build_chat(system, [*turns, question]) for system, turns in contexts for question in questions]


@define_computation(version=1, batch_size=lambda model: model.reads_together)
def read_outcomes(model: Model, batch: Sequence[Mapping[str, Any]]) -> list[Arrays]:
    """Return each outcome as [context, question, *axes].

    Inputs:
        contexts, questions: Every context is followed by every `ScoredQuestion`.
        directions: A `DirectionInput` for each question; empty for no projection.
        choices: Each question as it is asked for yes or no, and those two words; optional.
        readouts: A `ReadoutInput` by name; optional.
        is_reference: Read in float32, whatever the precision of the model.
    """
    is_reference = batch[0].get("is_reference", False)  # such a task has a stage of its own
    requests = [_build_requests(**inputs) for inputs in batch]
    with model.arithmetic("float32") if is_reference else nullcontext():
        outputs = iter(model.read_together([request for group in requests for request in group]))
    return [
        _gather_arrays([next(outputs) for _ in group], **inputs) for inputs, group in zip(batch, requests, strict=True)
    ]


def _build_requests(
    contexts: Sequence[Context],
    questions: Sequence[ScoredQuestion],
    directions: Sequence[DirectionInput],
    choices: tuple[Sequence[str], Sequence[str]] | None = None,
    readouts: Mapping[str, ReadoutInput] = {},
    **_: Any,
) -> list[tuple[list[Chat], dict[str, Readout]]]:
    by_name: dict[str, Readout] = {"behaviour": build_behaviour_readout([*questions] * len(contexts))}
    by_name |= {item.digest: Projection(item.direction) for item in directions}
    for name, item in readouts.items():
        if item.readout is None:
            raise MechprobeError(f"The outcome {name!r} is a readout. Pass it to mp.Study.load to extend this run.")
        by_name[name] = item.readout
    requests = [(build_chats(contexts, [question.question for question in questions]), by_name)]
    return [*requests, (build_chats(contexts, choices[0]), {"choice": LogOdds(*choices[1])})] if choices else requests


def _gather_arrays(
    outputs: Sequence[Results], contexts: Sequence[Context], directions: Sequence[DirectionInput], **_: Any
) -> Arrays:
    arrays = {name: out[name].unflatten(0, (len(contexts), -1)).numpy() for out in outputs for name in out}
    by_digest = {item.digest: arrays.pop(item.digest) for item in {item.digest: item for item in directions}.values()}
    axes = {
        name: {axis: None if labels is None else list(labels) for axis, labels in list(out.axes[name].items())[1:]}
        for out in outputs
        for name in out
        if name in arrays
    }
    if directions:
        arrays["projection"] = np.stack([by_digest[item.digest][:, i] for i, item in enumerate(directions)], 1)
        axes["projection"] = {"layer": list(range(arrays["projection"].shape[-1]))}
    return arrays | {"axes": encode_json(axes)}


def get_outcome_axes(result: Arrays) -> dict[str, dict[str, list[Any] | None]]:
    """Return, for each outcome in a result of `read_outcomes`, the labels of the axes after `question`."""
    return dict(decode_json(result["axes"]))
