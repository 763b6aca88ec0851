"""Chats, strings and answers to token ids."""

import re
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from mechprobe.arrays import Ints
from mechprobe.errors import MechprobeError
from mechprobe.text.template import SLOT, Template, Turn, Turns, slot

_CUT = "\ue002"
_REMEMBERED = 100_000
_ANCHOR = 256  # characters at the end of a prompt that can bear on how its continuation is split


class _Frame(NamedTuple):
    """The template's own text around some turns, and the order in which the turns appear."""

    literals: list[str]
    order: list[int]


class Renderer:
    """Tokenises for one template and its tokenizer, which it never changes.

    A study asks for the same few turns in thousands of arrangements. The first time a turn or a sequence
    of roles is met, the whole chat goes through the template and the tokenizer. Only if assembling it from
    cached pieces gives those very ids are its turns assembled that way from then on.
    """

    def __init__(self, template: Template) -> None:
        self.template, self.tokenizer = template, template.tokenizer
        self._trusted: set[Turn | tuple[str, ...]] = set()
        self._frame = lru_cache(1024)(self._build_frame)
        self._piece = lru_cache(_REMEMBERED)(lambda text: np.array(self._encode(text), np.int32).tobytes())
        self._head = lru_cache(1024)(self._encode)
        self.reply = lru_cache(_REMEMBERED)(self._reply)

    @cached_property
    def end_of_turn(self) -> set[int]:
        """The control token with which the template closes an answer, if there is one."""
        token = self.special_in(self.template.closing) if self._reads_chats else None
        return set(self._encode(token)) if token else set()

    @cached_property
    def skipped_thought(self) -> tuple[int, ...]:
        """Where prompts end before the thought: the ids of an empty one, which a scored answer then follows."""
        lead = self.template.lead.rstrip(" ") if self.template.thinks else ""
        return self.after(self._asked, lead) if lead else ()

    def ids(self, turns: Turns) -> Ints:
        roles = tuple([turn.role for turn in turns])
        if roles in self._trusted and self._trusted.issuperset(turns):
            return self._assemble(roles, turns)
        for turn in turns:
            self.refuse_special(turn.content + turn.extra)
        text = self.template.prompt(turns)
        self.template.require_kept(turns, text)
        ids = np.array(self._encode(text), np.int32)
        if any(turn.extra or turn.begun for turn in turns):
            return ids
        for index in sorted(set(range(len(turns))) - set(self._frame(roles).order)):
            raise self.template.loses(index + 1, turns[index])
        if np.array_equal(ids, self._assemble(roles, turns)):
            if len(self._trusted) > _REMEMBERED:
                self._trusted.clear()
            # Templates trim some turns and not others, so a padded turn is never taken on trust.
            self._trusted.update([roles, *(turn for turn in turns if turn.content == turn.content.strip() != "")])
        return ids

    def string(self, text: str, bos: list[int]) -> Ints:
        """The ids of a string, after `bos` unless the string has that or was rendered by the template."""
        ids = self._encode(text)
        opened = ids[:1] == bos or (self._opening is not None and text.startswith(self._opening))
        return np.array(ids if opened else bos + ids, np.int32)

    def ranges(self, turns: Turns) -> list[tuple[int, int]]:
        """The characters of the prompt's text that each turn's content occupies."""
        text = self.template.prompt(turns)
        found = {}
        cursor = 0
        frame = self._frame_of(tuple(turn._replace(content=slot(index)) for index, turn in enumerate(turns)))
        for literal, index in zip(frame.literals, frame.order, strict=False):
            content = turns[index].content.strip()
            lead = text.find(literal.strip(), cursor)
            start = text.find(content, lead + len(literal.strip())) if lead >= 0 else -1
            if start < 0:
                break
            cursor = start + len(content)
            found[index] = (start, cursor)
        if missing := sorted(set(range(len(turns))) - set(found)):
            raise MechprobeError(f"The chat template rewrites turn {missing[0] + 1}, so it has no span.")
        return [found[index] for index in range(len(turns))]

    def special_in(self, text: str) -> str | None:
        """The first control token that `text` spells, if any."""
        match = self._specials.search(text)
        return match.group() if match else None

    def refuse_special(self, text: str) -> None:
        if token := self.special_in(text):
            raise MechprobeError(
                f"The text {text[:80]!r} spells the model's control token {token!r}, which could open or close "
                "a turn. Reword it, or pass token ids."
            )

    def after(self, prompt: str, text: str) -> tuple[int, ...]:
        """The ids of `text` when it follows `prompt`, whose own ids never change."""
        for anchor in (prompt[-_ANCHOR:], "\n", "0"):  # later anchors serve when a token would span the join
            head = self._head(anchor)
            whole = self._encode(anchor + text)
            if whole[: len(head)] == head:
                return tuple(whole[len(head) :])
        return tuple(self._encode(text))

    def _reply(self, text: str) -> tuple[int, ...]:
        """The ids that the template gives `text` as the assistant's answer, less the end of the turn."""
        self.refuse_special(text)
        thought = self.template.lead.rstrip(" ") if self.template.thinks else ""
        return self.after(self._asked + thought, self.template.as_answer(text))

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _frame_of(self, slotted: Turns) -> _Frame:
        parts = SLOT.split(self.template.prompt(slotted))
        return _Frame(parts[::2], [int(index) for index in parts[1::2]])

    def _build_frame(self, roles: tuple[str, ...]) -> _Frame:
        return self._frame_of(tuple(Turn(role, slot(index)) for index, role in enumerate(roles)))

    def _assemble(self, roles: tuple[str, ...], turns: Turns) -> Ints:
        literals, order = self._frame(roles)
        text = "".join([a + turns[i].content for a, i in zip(literals, order, strict=False)]) + literals[-1]
        for marker in self._boundaries:
            text = text.replace(marker, _CUT + marker)
        return np.frombuffer(b"".join(map(self._piece, text.split(_CUT))), np.int32)

    @cached_property
    def _asked(self) -> str:
        return self.template.prompt((Turn("user", "?"),))

    @cached_property
    def _reads_chats(self) -> bool:
        """Strings and ids work whatever is wrong with the template."""
        try:
            return bool(self._asked and self._specials)
        except MechprobeError:
            return False

    @cached_property
    def _opening(self) -> str | None:
        """The control token with which every rendered chat begins, if there is one."""
        match = self._specials.match(self._asked) if self._reads_chats else None
        return match.group() if match else None

    @cached_property
    def _markers(self) -> list[Any]:
        """The added tokens that the template itself writes."""
        text = self.template.prompt((Turn("user", "a"), Turn("assistant", "b"), Turn("user", "c"))) + self.template.lead
        return [t for t in self.tokenizer.added_tokens_decoder.values() if t.content.strip() and t.content in text]

    @cached_property
    def _specials(self) -> re.Pattern[str]:
        special = [token for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        return re.compile("|".join(re.escape(token.content) for token in special + self._markers) or "(?!)")

    @cached_property
    def _boundaries(self) -> list[str]:
        """The markers that a tokenizer cuts out before it does anything else."""
        return [token.content for token in self._markers if not (token.lstrip or token.single_word or token.normalized)]
