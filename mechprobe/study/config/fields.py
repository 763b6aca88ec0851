"""The kinds of value that a study file holds."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

MAX_CHARACTERS = 20_000


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


def _require_text(text: str) -> str:
    if not text.strip() or "\0" in text:
        raise ValueError("the text is empty or holds a NUL character")
    return text


def _require_distinct(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if not values or len(set(values)) < len(values):
        raise ValueError("give at least one value, and none twice")
    return values


def _require_pattern(text: str) -> str:
    if control := re.search(r"[\a\b\f]", text):
        raise ValueError(
            f"this pattern holds the control character {control[0]!r}. In TOML, put a regular expression in single "
            "quotes, so that its backslashes stay"
        )
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"this is not a regular expression: {error}") from None
    return text


Text = Annotated[str, Field(max_length=MAX_CHARACTERS), AfterValidator(_require_text)]
Pattern = Annotated[Text, AfterValidator(_require_pattern)]
Distinct = AfterValidator(_require_distinct)
