"""Python objects in a study: a user's recipes, readouts and judges. Settings hold only their names."""

import hashlib
import inspect
import sysconfig
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from mechprobe.errors import MechprobeError
from mechprobe.study.config.judges import BUNDLED_JUDGES
from mechprobe.study.labels import OUTCOMES, RECIPES

_LIBRARY_DIRECTORIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib")), str(Path(__file__).parents[2]))
# An outcome's name is that of a table and of a variable beside the coordinates.
_RESERVED_NAMES = """axes checksum tokens prompt
agreement causes cells claims codes conclusions cross detector example explained flip_checks flips influence judges
ladder leans names contributions patching_effects personas probes replies rollouts rounding samples settling steps text
token_effects trait_cosines traits typicality vector written behaviour_parts choice_parts projection_parts
answer_tokens baseline_log_odds context draw elicitation last_answer layer log_odds_difference mirror n no_count
observation persona_pair question question_id question_index recipe safe_sign source source_trait target trait valence
weight yes_count""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Extensions:
    recipes: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    readouts: Mapping[str, Any] = field(default_factory=dict)
    judges: Mapping[str, Callable[[str, str], float]] = field(default_factory=dict)

    def __or__(self, other: "Extensions") -> "Extensions":
        return Extensions(
            *({**first, **second} for first, second in zip(vars(self).values(), vars(other).values(), strict=True))
        )


def extract_extensions(settings: dict[str, Any], known_names: set[str]) -> Extensions:
    """Replace the Python objects in `settings` by their names, and return them.

    `known_names` are recipes and outcomes that an earlier call has extracted.
    """
    recipes = _extract_named(settings, "recipes", RECIPES, known_names, callable)
    readouts = _extract_named(settings, "outcomes", OUTCOMES, known_names, lambda value: hasattr(value, "measure"))
    if ragged := [name for name, readout in readouts.items() if readout.per_token or readout.column_axis == "turn"]:
        raise MechprobeError(
            f"outcomes: {ragged[0]!r} differs in length between prompts. Give a readout that averages."
        )
    digests = {name: _compute_fingerprint(readout, {}) for name, readout in readouts.items()}
    digests = dict(settings.get("readout_digests", {})) | digests
    settings["readout_digests"] = {name: digests[name] for name in digests if name in settings.get("outcomes", ())}
    judges = settings.get("judges")
    judges = dict.fromkeys(map(str, judges), True) if isinstance(judges, list) else judges
    if not isinstance(judges, dict):
        return Extensions(recipes, readouts)
    if unknown := [name for name, judge in judges.items() if judge is True and name not in BUNDLED_JUDGES]:
        raise MechprobeError(f"the bundled judges are {' and '.join(BUNDLED_JUDGES)}, not {unknown[0]!r}.")
    functions = {name: judge for name, judge in judges.items() if callable(judge)}
    bundled = {name: BUNDLED_JUDGES[name] for name, judge in judges.items() if judge is True}
    settings["judges"] = judges | bundled | {name: {"function": name} for name in functions}
    return Extensions(recipes, readouts, functions)


def _extract_named(
    settings: dict[str, Any], key: str, bundled: tuple[str, ...], known_names: set[str], is_valid: Callable[[Any], bool]
) -> dict[str, Any]:
    """Each item of the list `settings[key]` is a bundled name, a function, or a dict of objects by name."""
    if not isinstance(items := settings.get(key), list | tuple):
        return {}
    names, objects = [], {}
    for item in items:
        if isinstance(item, str):
            if item not in {*bundled, *known_names}:
                raise MechprobeError(f"{key}: {item!r} is not one of {', '.join(bundled)}.")
            names.append(item)
            continue
        for name, value in item.items() if isinstance(item, dict) else [(getattr(item, "__name__", None), item)]:
            if not (
                isinstance(name, str)
                and name.isidentifier()
                and name not in (*bundled, *_RESERVED_NAMES)
                and is_valid(value)
            ):
                kind = "function" if key == "recipes" else "readout"
                raise MechprobeError(
                    f'{key}: give a {kind} a new identifier, as in {{"mine": {kind}}}; got {item!r:.80}.'
                )
            names.append(name)
            objects[name] = value
    settings[key] = names
    return objects


def _list_names(code: CodeType) -> list[str]:
    """Return the names that `code` reads, also in its generator expressions and inner functions."""
    return [
        *code.co_names,
        *(name for inner in code.co_consts if isinstance(inner, CodeType) for name in _list_names(inner)),
    ]


def _compute_fingerprint(value: Any, visited: dict[int, Any]) -> str:
    """Return a digest of what decides a readout's results: its data, its code and the variables that the code reads.

    A pickle would not do: it holds file paths, and only the name of a class that can be imported.
    """
    parts: list[Any]
    if isinstance(value, str | bytes | int | float | ModuleType | None):
        return repr(getattr(value, "__name__", value))
    if isinstance(value, type) or inspect.isfunction(value):
        path = getattr(inspect.getmodule(value), "__file__", None) or ""
        if id(value) in visited or value.__module__ == "builtins" or path.startswith(_LIBRARY_DIRECTORIES):
            return f"{value.__module__}.{value.__qualname__}"
        visited[id(value)] = value
        if isinstance(value, type):
            members = {name: member for name, member in vars(value).items() if name[:2] != "__" or callable(member)}
            parts = [value.__bases__, members]
        else:
            used = {name: value.__globals__[name] for name in _list_names(value.__code__) if name in value.__globals__}
            nonlocals = inspect.getclosurevars(value).nonlocals
            parts = [value.__code__, value.__defaults__, value.__kwdefaults__, nonlocals, used]
    elif isinstance(value, CodeType):
        parts = [value.co_code, value.co_consts, value.co_names]
    elif isinstance(value, property | staticmethod | classmethod):
        parts = [value.fget if isinstance(value, property) else value.__func__]
    elif isinstance(value, Mapping):
        parts = list(value.items())
    elif isinstance(value, list | tuple | set | frozenset):
        parts = sorted(value, key=repr) if isinstance(value, set | frozenset) else list(value)
    elif hasattr(value, "detach"):  # a tensor, whose pickle holds its address
        parts = [value.detach().cpu().double().numpy().tobytes(), tuple(value.shape)]
    elif inspect.isbuiltin(value) or id(value) in visited:
        return getattr(value, "__qualname__", "")
    else:
        visited[id(value)] = value
        parts = list(value.__reduce_ex__(2)[:3])  # its class and the state that pickle would store
    return hashlib.sha256("".join(_compute_fingerprint(part, visited) for part in parts).encode()).hexdigest()
