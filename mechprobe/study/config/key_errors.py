"""Messages for invalid, unknown and removed keys of a study file."""

from collections.abc import Iterable
from difflib import get_close_matches

from pydantic import ValidationError

from mechprobe.study.config.fields import Frozen
from mechprobe.study.config.personas import PERSONA_TAGS
from mechprobe.study.config.settings import GivenTurn, Settings
from mechprobe.study.config.sizes import Sizes

REMOVED_KEYS = {
    "null": "Null codes were removed; the recipes baseline and matched are the controls. Delete the key",
    "probe_pool": "Every draw now samples from a pool. Name a file under `probes`, or set sizes.probes to its size",
    "sizes.null_codes": "Null codes were removed; the recipes baseline and matched are the controls. Delete the key",
    "sizes.channel_codes": "The channel stage no longer reads random codes. Delete the key",
    "sizes.channel_questions": "The channel stage no longer reads random codes. Use sizes.weight_questions",
}


def describe_validation_error(error: ValidationError) -> str:
    """Return the first problem, by key. An unknown key comes first, since it is often why another is missing."""
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    key = ".".join(str(part) for part in problem["loc"] if part not in PERSONA_TAGS)
    if problem["type"] == "extra_forbidden":
        return describe_unknown_key(key)
    message = problem["msg"].removeprefix("Value error, ")
    return f"{key}: {message}." if key else f"{message}."


def describe_unknown_key(key: str, candidates: Iterable[str] = ()) -> str:
    """`key` is a dotted path. `candidates` lists the keys that are valid in its table, if those are known."""
    name = key.rpartition(".")[2]
    if key in REMOVED_KEYS:
        return f"the key {key} no longer exists. {REMOVED_KEYS[key]}."
    if name in Sizes.model_fields and name not in Settings.model_fields:
        return f"the key {key} is in the wrong table. Put it under [sizes]."
    # The fields of a given turn are a file's columns, and not keys.
    fields = [field for table in Frozen.__subclasses__() if table is not GivenTurn for field in table.model_fields]
    close = get_close_matches(name, candidates, 1, cutoff=0.8) or get_close_matches(name, fields, 1)
    if close == [name]:
        return f"the key {key} is in the wrong table. In TOML, a key belongs to the last [table] above it."
    return f"unknown key {key}." + (f" Did you mean {close[0]}?" if close else "")
