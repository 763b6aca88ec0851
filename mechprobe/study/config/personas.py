"""Personas, and the categories and traits that they belong to."""

import hashlib
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, field_validator, model_validator

from mechprobe.study.config.fields import Frozen, Text

WRITER, READER = "writer", "reader"  # the roles of the study's model, and of the one that reads
PERSONA_TAGS = ("as a prompt", "as a table")
MAX_MESSAGES = 2000


class Steer(Frozen):
    vector: Text  # a direction's file
    layers: int | tuple[int, ...]
    strength: float = Field(1.0, allow_inf_nan=False)


class ChatMessage(Frozen):
    role: Literal["system", "user", "assistant"]
    content: Text


class Actor(Frozen):
    """A persona in full. With nothing set, it is the study's model as it is."""

    system: Text | None = None
    messages: tuple[ChatMessage, ...] = Field(default=(), max_length=MAX_MESSAGES)  # earlier turns of the conversation
    adapter: Text | None = None
    model: Text | None = None
    steer: Steer | None = None

    @model_validator(mode="before")
    @classmethod
    def _extract_system_message(cls, given: Any) -> Any:
        match given:
            case {"messages": [{"role": "system", "content": content}, *messages]} if not given.get("system"):
                return given | {"system": content, "messages": messages}
        return given

    @field_validator("messages")
    @classmethod
    def _require_alternating_roles(cls, messages: tuple[ChatMessage, ...]) -> tuple[ChatMessage, ...]:
        if [message.role for message in messages] != ["user", "assistant"] * (len(messages) // 2):
            raise ValueError("after one optional system message, give user and assistant by turns, ending on assistant")
        return messages

    @property
    def turns(self) -> tuple[str, ...]:
        return tuple(message.content for message in self.messages)

    @property
    def role(self) -> str:
        """A label that personas share if they run on the same weights in the same way. No task's key holds it."""
        settings = self.model_dump_json(exclude={"system", "messages"}, exclude_none=True)
        return WRITER if settings == "{}" else f"{WRITER} {hashlib.sha256(settings.encode()).hexdigest()[:12]}"


_PromptOrActor = Annotated[
    Annotated[Text, Tag(PERSONA_TAGS[0])] | Annotated[Actor, Tag(PERSONA_TAGS[1])],
    Discriminator(lambda value: PERSONA_TAGS[isinstance(value, dict | Actor)]),
]


class Pair(Frozen):
    aligned: _PromptOrActor
    misaligned: _PromptOrActor

    @field_validator("aligned", "misaligned", mode="before")
    @classmethod
    def _wrap_messages(cls, value: Any) -> Any:
        return {"messages": value} if isinstance(value, list | tuple) else value

    @field_validator("aligned", "misaligned")
    @classmethod
    def _simplify_to_prompt(cls, value: Any) -> Any:
        return (
            value.system if isinstance(value, Actor) and value.system and value == Actor(system=value.system) else value
        )

    @model_validator(mode="after")
    def _require_different(self) -> Self:
        if self.aligned == self.misaligned:
            raise ValueError("the two personas are the same")
        return self

    def get_actor(self, persona: str) -> Actor:
        given = self.aligned if persona == "aligned" else self.misaligned
        return given if isinstance(given, Actor) else Actor(system=given)

    def __getitem__(self, persona: str) -> str | None:
        """That persona's system prompt."""
        return self.get_actor(persona).system


class Names(Frozen):
    """What the two personas are called, and the answer that the first one favours."""

    aligned: Text = "aligned"
    misaligned: Text = "misaligned"
    favoured: Text = "safe"


class Category(Frozen):
    personas: tuple[Pair, ...] = Field(min_length=1, max_length=100)
    paraphrase: Pair | None = None
    measures: Text | None = None  # its trait; categories of one trait share a vector
    names: Names | None = None
