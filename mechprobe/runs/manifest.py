"""The content of `manifest.json`."""

from typing import Annotated, Any

from pydantic import BaseModel, Field

FORMAT_VERSION = 3


class ModelRecord(BaseModel):
    """A field that is None is unknown: a model in memory has no revision, and one never loaded no weights digest."""

    name: str
    revision: str | None = None
    weights: str | None = None
    tokenizer: str | None = None


class RoleRecord(BaseModel):
    name: str
    revision: str | None
    identity: str  # in the key of each of the role's tasks


class TableRecord(BaseModel):
    checksum: int | None
    text_columns: list[str]


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    finished: bool = False
    identity: str
    model: ModelRecord
    others: dict[str, RoleRecord] = {}
    template: dict[str, Any]
    versions: dict[str, str]
    study: dict[str, Any]
    initial_sizes: dict[str, Any] = {}  # each size's value when the run first used it
    engine: dict[str, Any] | None = None
    tables: dict[Annotated[str, Field(pattern=r"^\w+$")], TableRecord] = {}
    measurements: int | None = None  # the checksum of that file
    vector: int | None = None  # likewise
    tokens: int = 0
    tokens_per_second: float | None = None
    time_budget: dict[str, float] = {}  # `minutes`, and the `draws` that were chosen for them
    next_step: dict[str, Any] = {}  # the `command` that halves the intervals, its `draws` and its `tokens`
