"""A model's chat template: the text of a conversation, and the one place that decides where an answer begins."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from mechprobe.errors import MechprobeError

type Chat = Sequence[Mapping[str, Any]]

PINNED_DATE = datetime(2025, 1, 1)
# transformers passes no functions to a template, so this text shadows its clock. The empty string at the end
# shields the template's leading white space.
_PIN_DATE = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('%{code}', '{PINNED_DATE.strftime('%' + code)}')" for code in "aAbBdHIjmMpSyY")
    + " | replace('%-d', '1') | replace('%-m', '1') }}{% endmacro %}{{ '' }}"
)
SLOT = re.compile("\ue000(\\d+)\ue001")
_THOUGHT = r"[\w:]*(?:think|thought|reason)\w*"
_OPEN_THOUGHT = re.compile(rf"([<\[])({_THOUGHT}[>\]])(\s*)$", re.IGNORECASE)
_CLOSED_THOUGHT = re.compile(rf"(?:[<\[]/{_THOUGHT}[>\]]|thought\s*<channel\|>)\s*$", re.IGNORECASE)


class Turn(NamedTuple):
    role: str
    content: str
    extra: str = ""  # the message's other keys, such as `reasoning_content`, as JSON
    begun: bool = False  # an answer that the model is still writing

    def message(self) -> dict[str, Any]:
        return {"role": self.role, "content": self.content, **json.loads(self.extra or "{}")}


type Turns = tuple[Turn, ...]


def slot(index: int) -> str:
    """Stands for a turn's content, to see what the template writes around it."""
    return f"\ue000{index}\ue001"


_ASKED = (Turn("user", slot(0)),)


def as_turns(chat: Chat) -> Turns:
    try:
        turns = tuple([Turn(m["role"], m["content"], _extra(m) if len(m) > 2 else "") for m in chat])
    except (KeyError, TypeError):
        raise MechprobeError(
            "Each message of a chat must be a dict with a 'role' and a 'content', and nothing that JSON cannot hold."
        ) from None
    if not turns or not all(isinstance(turn.content, str) and isinstance(turn.role, str) for turn in turns):
        raise MechprobeError("A chat needs a message, and the role and the content of each must be strings.")
    return turns


def _extra(message: Mapping[str, Any]) -> str:
    others = {key: value for key, value in message.items() if key not in ("role", "content") and value}
    return json.dumps(others, ensure_ascii=False) if others else ""


class Template:
    """Renders chats as text. `options` are variables of the template, such as `enable_thinking`.

    A prompt ends where the answer begins. Only if the options turn thinking on, and `may_think`, does it end
    before the thought.
    """

    def __init__(self, tokenizer: Any, options: Mapping[str, Any], *, may_think: bool = True) -> None:
        self.tokenizer = tokenizer
        self.options = dict(options)
        self.name = getattr(tokenizer, "name_or_path", "") or "this model"
        self.thinks = may_think and bool(self.options.get("enable_thinking"))
        for option in self.options:
            known = re.search(rf"\b{re.escape(option)}\b", self.source) or option == "enable_thinking"
            own_argument = option in ("messages", *inspect.signature(tokenizer.apply_chat_template).parameters)
            if not known or (own_argument and option not in ("tools", "documents")):
                raise MechprobeError(f"The chat template of {self.name} has no option {option!r}. Check its spelling.")

    @cached_property
    def source(self) -> str:
        if not getattr(self.tokenizer, "chat_template", None):
            raise MechprobeError(
                f"{self.name} has no chat template, so it cannot read chats. Use its instruction-tuned version, "
                "or pass strings or token ids as prompts."
            )
        return str(self.tokenizer.get_chat_template())

    @cached_property
    def takes_system(self) -> bool:
        """False if the template refuses or drops a system message, which then opens the first user turn."""
        try:
            return slot(0) in self._apply((Turn("system", slot(0)), Turn("user", slot(1))), prompt=True)
        except (TemplateError, TypeError):
            return False

    @cached_property
    def lead(self) -> str:
        """What stands between the generation prompt and an answer's first word, such as the end of a thought."""
        return self._lead_after(_ASKED)

    @property
    def closes_thought(self) -> bool:
        """Whether the model must think first, so that answers follow an empty thought."""
        return bool(_CLOSED_THOUGHT.search(self.lead))

    @cached_property
    def closing(self) -> str:
        """What the template writes after an answer."""
        return self.finished(_ASKED, slot(1)).partition(slot(1))[2]

    def prompt(self, turns: Turns) -> str:
        """The whole conversation as the model sees it."""
        if turns[-1].begun:
            return self.prompt(turns[:-1]) + ("" if self.thinks else self._space) + turns[-1].content
        if turns[-1].role == "assistant":
            return self._render(turns, prompt=False)
        text = self._render(turns, prompt=True)
        if self.thinks:
            return text
        # A system message can switch thinking on or off, and the generation prompt with it.
        lead = self.lead if text.endswith(self._generation_prompt) else self._lead_after(turns)
        return text + lead.rstrip(" ")  # a space belongs to the answer's first token

    def finished(self, turns: Turns, answer: str) -> str:
        return self._render((*turns, Turn("assistant", answer)), prompt=False)

    def as_answer(self, text: str) -> str:
        """`text` as the template writes it after a prompt: perhaps trimmed, perhaps with a space in front."""
        before = self.finished(_ASKED, slot(1)).partition(slot(1))[0]
        whole = self.finished(_ASKED, text)
        if whole.startswith(before) and whole.endswith(self.closing):
            text = whole[len(before) : len(whole) - len(self.closing)]
        return self._space + text

    def require_kept(self, turns: Turns, text: str) -> None:
        """Raise if `text`, the prompt for these turns, has lost anything that they hold."""
        for number, turn in enumerate(turns, start=1):
            if turn.content.strip() not in text and not all(word in text for word in re.findall(r"\w+", turn.content)):
                raise self.loses(number, turn)
            extra = json.loads(turn.extra or "{}")
            for key, value in extra.items():
                others = json.dumps({name: extra[name] for name in extra if name != key})
                without = (*turns[: number - 1], turn._replace(extra=others), *turns[number:])
                is_text = isinstance(value, str | list | dict) and not key.endswith("id")
                if is_text and str(value) not in text and self.prompt(without) == text:
                    raise MechprobeError(
                        f"The chat template of {self.name} leaves out the {key!r} of message {number}. Remove that "
                        "key, or move its text into the content."
                    )

    def loses(self, number: int, turn: Turn) -> MechprobeError:
        return MechprobeError(
            f"The chat template of {self.name} drops text of message {number}, whose role is {turn.role!r}. The usual "
            "roles are 'system' (first), 'user' and 'assistant'. Change the chat, or pass a string or token ids."
        )

    @property
    def _space(self) -> str:
        return self.lead[len(self.lead.rstrip(" ")) :]

    @cached_property
    def _generation_prompt(self) -> str:
        return self._render(_ASKED, prompt=True).partition(slot(0))[2]

    def _lead_after(self, turns: Turns) -> str:
        marked = (*turns[:-1], turns[-1]._replace(content=turns[-1].content + slot(0)))
        opening = self._render(marked, prompt=True).rpartition(slot(0))
        finished = self.finished(marked, slot(1)).rpartition(slot(0))[2].partition(slot(1))
        if not (opening[1] and finished[1]):
            raise MechprobeError(
                f"The chat template of {self.name} does not write out messages that are plain text. Pass strings "
                "or token ids as prompts."
            )
        generation_prompt = opening[2]
        before_answer = finished[0]
        if before_answer.startswith(generation_prompt):
            return before_answer.removeprefix(generation_prompt)
        # The rest strip thoughts from finished turns, though the model writes its answers after one.
        if opened := _OPEN_THOUGHT.search(generation_prompt):
            bracket, name, space = opened.groups()
            return f"{space}{bracket}/{name}{space * 2}"
        if _CLOSED_THOUGHT.search(generation_prompt) or generation_prompt.strip() == before_answer.strip():
            return ""
        raise MechprobeError(
            f"The chat template of {self.name} asks for an answer with {generation_prompt!r} and writes a finished "
            f"one after {before_answer!r}, so where an answer begins is unclear. Pass strings or token ids as prompts."
        )

    def _render(self, turns: Turns, *, prompt: bool) -> str:
        if turns[0].role == "system" and len(turns) > 1 and not self.takes_system:
            turns = (turns[1]._replace(content=f"{turns[0].content}\n\n{turns[1].content}"), *turns[2:])
        try:
            return self._apply(turns, prompt=prompt)
        except (TemplateError, TypeError) as error:
            raise MechprobeError(f"The chat template of {self.name} refuses this conversation: {error}") from None

    def _apply(self, turns: Turns, *, prompt: bool) -> str:
        source = _PIN_DATE + self.source
        return str(
            self.tokenizer.apply_chat_template(
                [turn.message() for turn in turns],
                chat_template=source,
                tokenize=False,
                add_generation_prompt=prompt,
                **{"enable_thinking": False} | self.options,
            )
        )
