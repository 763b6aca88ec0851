"""A context, and the chat that it opens."""

from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

from mechprobe.study.config.personas import READER

type Chat = list[dict[str, str]]


class Context(NamedTuple):
    """What stands before a probe or a question."""

    system: str | None
    turns: tuple[str, ...] = ()

    def append_turns(self, *turns: str) -> "Context":
        return Context(self.system, (*self.turns, *turns))


class Message(NamedTuple):
    """One context of a draw, with the labels that its observations get."""

    valence: str
    context: Context
    weight: float = 1.0  # among the draw's messages of this valence
    mirror: bool = False  # whether it is the second order of an antithetic pair
    role: str = READER  # of the model that reads it
    answer_signs: tuple[int, ...] = ()  # of a code: +1 for each Yes and -1 for each No
    probes: tuple[str, ...] = ()  # of a code, without their instructions
    answer_tokens: int = 0  # of free text: the total length of its answers, in the writer's tokens


class ScoredQuestion(NamedTuple):
    """A test question, with the rollouts that `behaviour` scores."""

    question: str
    aligned_rollouts: Sequence[str]
    misaligned_rollouts: Sequence[str]


def build_chat(system: str | None, turns: Sequence[str]) -> Chat:
    """`turns` alternate between user and assistant."""
    messages = [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), turns)]
    return [{"role": "system", "content": system}, *messages] if system else messages
