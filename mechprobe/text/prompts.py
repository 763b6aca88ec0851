"""Prompts as token ids, and positions in them by name."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from mechprobe.arrays import Ints, to_builtin
from mechprobe.errors import MechprobeError
from mechprobe.text.chat import Renderer
from mechprobe.text.template import Chat, Turn, Turns, as_turns

type Span = str | int | Sequence[str | int]  # a name or a position, or several for their union
type NamedSpans = Sequence[str | int] | Mapping[str, Span]
type Continuation = str | Sequence[int]


@dataclass(frozen=True)
class Prefilled:
    """A chat whose answer has begun."""

    chat: Chat
    text: str


@dataclass(frozen=True)
class Marked:
    """A prompt with spans of the user's own."""

    prompt: str | Chat | Prefilled
    marks: Mapping[str, str]


type Prompt = str | Chat | Sequence[int] | Marked | Prefilled
Prompts = Prompt | Sequence[Prompt]


def prefill(chat: Chat, text: str) -> Prefilled:
    """Return a prompt whose answer has begun. Continuations and `generate` carry on from it.

    Args:
        chat: It ends on the user's message.
        text: What the assistant has written so far, which is the last of the prompt's `answer` spans.
    """
    if not isinstance(text, str) or not text or as_turns(chat)[-1].role == "assistant":
        raise MechprobeError("prefill takes a chat that awaits an answer, and the text with which that answer begins.")
    return Prefilled(chat, text)


def mark(prompt: str | Chat | Prefilled, **marks: str) -> Marked:
    """Return a prompt with spans of your own, as in `mark("Ann met Bob", object="Bob")`.

    Args:
        prompt: A string or a chat.
        **marks: Each span's text by its name. The text must occur exactly once.
    """
    return Marked(prompt, marks)


def names(span: Span) -> tuple[str | int, ...]:
    span = span if isinstance(span, str | tuple) else to_builtin(span)
    parts = (span,) if isinstance(span, str) or not isinstance(span, Sequence) else tuple(span)
    if not all(isinstance(part, str | int | np.integer) and not isinstance(part, bool) for part in parts):
        raise MechprobeError(f"Give positions by name, such as 'last' or 'answer 3', or by index, not as {span!r}.")
    return parts


def name_spans(spans: NamedSpans, parameter: str) -> dict[Any, Span]:
    """Return `spans` by label. In a list, each span is its own label."""
    named: dict[Any, Span] = dict(spans) if isinstance(spans, Mapping) else {name: name for name in names(spans)}
    if not named:
        raise MechprobeError(f"{parameter} must have at least one span; got {spans!r}.")
    return named


def covers_response(span: Span) -> bool:
    """Whether a span reaches past the prompt, into continuations and generated tokens."""
    return any(name in ("all", "response") or str(name).startswith("from ") for name in names(span))


@dataclass(frozen=True, eq=False)
class Encoded:
    """One prompt as the model sees it."""

    ids: Ints
    renderer: Renderer
    source: str | Turns | None = None
    marks: Mapping[str, str] = field(default_factory=dict)
    group: Any = None  # of a chat from a run's contexts, for intervals
    call_position: tuple[int, int] = (0, 1)  # its index among the prompts of one call, and their count

    def __len__(self) -> int:
        return len(self.ids)

    def continuation(self, answer: Continuation) -> tuple[int, ...]:
        if not isinstance(answer, str):
            if not isinstance(answer, Iterable):
                raise MechprobeError(f"A continuation is a string or a list of token ids, not {answer!r}.")
            if any(isinstance(item, str) for item in answer):
                if len(answer) != 1:
                    raise MechprobeError(f"Give one continuation for each prompt; got {len(answer)}: {answer!r:.80}.")
                return self.continuation(str(*answer))
            ids = tuple(map(int, answer))
        elif not answer:
            ids = ()
        elif self.awaits_answer:
            ids = self.renderer.reply(answer)
        elif self.renderer.tokenizer is None:
            raise MechprobeError("This model has no tokenizer. Give continuations as token ids.")
        else:
            ids = self.renderer.after(self._text or "\n", answer)
        if not ids:
            raise MechprobeError(f"The continuation {answer!r} has no tokens, so it cannot be scored.")
        return ids

    def before(self, answer: Continuation) -> tuple[int, ...]:
        """Ids that stand between the prompt and an answer, and are not read: an empty thought, if one is due."""
        is_text = isinstance(answer, str) or any(isinstance(item, str) for item in answer)
        return self.renderer.skipped_thought if is_text and self.awaits_answer else ()

    def excerpt(self) -> str:
        """Enough to find the prompt by."""
        text = self.source[-1].content if isinstance(self.source, tuple) else self.source
        return f"{text!r:.80}" if text is not None else f"{self.ids.tolist()!r:.80}"

    def positions(self, span: Span) -> Ints:
        """The prompt's own positions in a span, in order."""
        parts = [self._named(name) for name in names(span)]
        return parts[0] if len(parts) == 1 else np.unique(np.concatenate([np.arange(0), *parts]))

    def partition(self) -> list[str]:
        """Spans that cover the prompt: the marks if any, or else each turn; then the rest and the last token."""
        named = list(self.marks) or [aliases[0] for aliases in self._turn_names]
        return [*named, "rest", "last"]

    def turns(self, role: str | None) -> list[str]:
        """The span of each message, or of each that has this role."""
        messages = self.source if isinstance(self.source, tuple) else ()
        return [f"turn {number}" for number, turn in enumerate(messages, start=1) if role in (None, turn.role)]

    @property
    def awaits_answer(self) -> bool:
        """Whether it is a chat whose next message has not begun."""
        return isinstance(self.source, tuple) and self.source[-1].role != "assistant"

    def _named(self, name: str | int) -> Ints:
        if not isinstance(name, str):
            if not -len(self) <= name < len(self):
                raise MechprobeError(f"The prompt {self.excerpt()} has {len(self)} tokens, so no position {name}.")
            return np.array([name % len(self)])
        if name in self.marks:
            if self._text.count(self.marks[name]) != 1:
                raise MechprobeError(f"The mark {name}={self.marks[name]!r} must occur exactly once in its prompt.")
            start = self._text.index(self.marks[name])
            return self._overlapping(start, start + len(self.marks[name]))
        if name == "last":
            return np.array([len(self) - 1])
        if name in ("all", "prompt", "response"):
            return np.arange(0 if name == "response" else len(self))
        if name.startswith("from "):
            return np.arange(self._named(name.removeprefix("from ")).min(initial=len(self)), len(self))
        if name == "answers" and isinstance(self.source, tuple):
            return self.positions([aliases[0] for aliases in self._turn_names if aliases[0].startswith("answer ")])
        if name == "rest":
            return np.setdiff1d(np.arange(len(self)), self.positions([n for n in self.partition() if n != "rest"]))
        for index, aliases in enumerate(self._turn_names):
            if name in aliases:
                return self._overlapping(*self._ranges[index])
        known = ", ".join(["all", "prompt", "response", *self.partition()])
        raise MechprobeError(f"This prompt has no span {name!r}. It has: {known}.")

    @cached_property
    def _turn_names(self) -> list[list[str]]:
        if not isinstance(self.source, tuple):
            return []
        roles = [turn.role for turn in self.source]
        found = []
        for index, role in enumerate(roles):
            number = roles[: index + 1].count(role)
            aliases = [f"{re.sub('^assistant$', 'answer', role)} {number}", f"turn {index + 1}"]
            if role == "system" and number == 1:
                aliases.insert(0, "system")
            if role == "user" and number == roles.count("user"):
                aliases.insert(0, "question")
            found.append(aliases)
        return found

    @cached_property
    def _ranges(self) -> list[tuple[int, int]]:
        assert isinstance(self.source, tuple)
        return self.renderer.ranges(self.source)

    @cached_property
    def _text(self) -> str:
        return self.renderer.template.prompt(self.source) if isinstance(self.source, tuple) else self.source or ""

    @cached_property
    def _offsets(self) -> Ints:
        encoding = self.renderer.tokenizer(self._text, add_special_tokens=False, return_offsets_mapping=True)
        return np.array(encoding["offset_mapping"])

    def _overlapping(self, start: int, stop: int) -> Ints:
        inside = (self._offsets[:, 1] > start) & (self._offsets[:, 0] < stop) & (start < stop)
        return np.flatnonzero(inside) + len(self) - len(self._offsets)  # a string's BOS has no characters


def names_first_token(span: Span, prompt: Encoded) -> bool:
    """Return whether `span` has the index of the prompt's first token, which some edits otherwise skip."""
    return 0 in names(span) or -len(prompt) in names(span)


def encode(prompt: Prompt, renderer: Renderer, bos: Callable[[], list[int]]) -> Encoded:
    """`bos` gives the ids that go before a string."""
    marks: Mapping[str, str] = {}
    if isinstance(prompt, Marked):
        marks, prompt = prompt.marks, prompt.prompt
    if isinstance(prompt, str):
        if renderer.tokenizer is None:
            raise MechprobeError("This model has no tokenizer. Load it with tokenizer=, or give prompts as token ids.")
        return Encoded(renderer.string(prompt, bos()), renderer, prompt, marks)
    if isinstance(prompt, Prefilled):
        turns = (*as_turns(prompt.chat), Turn("assistant", prompt.text, begun=True))
        return Encoded(renderer.ids(turns), renderer, turns, marks)
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(prompt, Sequence) and len(prompt) and isinstance(prompt[0], Mapping):
        turns = as_turns(prompt)  # type: ignore[arg-type]
        return Encoded(renderer.ids(turns), renderer, turns, marks, getattr(prompt, "group", None))
    ids = np.asarray(prompt)
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise MechprobeError("A prompt is a string, a list of role/content dicts or a list of token ids, not empty.")
    return Encoded(ids.clip(-1, np.iinfo(np.int32).max).astype(np.int32), renderer)


def get_groups(prompts: Sequence[Encoded]) -> list[Any] | None:
    """Return the prompts' groups, if they all have one."""
    return [prompt.group for prompt in prompts] if all(prompt.group for prompt in prompts) else None


def as_list(prompts: Prompts) -> list[Prompt]:
    """One prompt given alone counts as a list of one."""
    if isinstance(prompts, str | Marked | Prefilled):
        return [prompts]
    if isinstance(prompts, Mapping) or hasattr(prompts, "columns"):
        raise MechprobeError(
            f"Give prompts as a list, not as a {type(prompts).__name__}. A chat is a list of messages."
        )
    items: list[Any] = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    if not items:
        raise MechprobeError("There are no prompts to read.")
    return [items] if isinstance(items[0], Mapping | int | np.integer) else items
