"""The tables [traits] of a study file, and persona-vector trait files. Each becomes one or more categories."""

from pathlib import Path
from typing import Any

from mechprobe.errors import MechprobeError
from mechprobe.study.config.key_errors import describe_unknown_key
from mechprobe.study.config.readers import documents, files, records
from mechprobe.study.config.sizes import MAX_QUESTIONS
from mechprobe.study.labels import PERSONAS

Rows = list[dict[str, Any]]
_KEYS = ("personas", "paraphrase", "favoured", "questions", "categories", "file")


def convert_traits(traits: Any, origin: str) -> dict[str, Any]:
    if not isinstance(traits, dict) or not traits or not all(isinstance(trait, dict) for trait in traits.values()):
        raise MechprobeError(f"{origin}: traits must be tables by name, as in [[traits.honesty.personas]].")
    converted: dict[str, Any] = {}
    for name, trait in traits.items():
        categories = (settings := dict(trait)).pop("categories", [name])
        if not isinstance(categories, list) or not all(
            isinstance(category, str) and category not in converted for category in categories
        ):
            raise MechprobeError(f"{origin}: traits.{name}.categories must list names that no other trait has.")
        converted |= dict.fromkeys(categories, _convert_trait(name, settings, origin))
    return converted


def _convert_trait(name: str, trait: dict[str, Any], origin: str) -> dict[str, Any]:
    """The personas' keys are their names, and the one that the first pair gives first is the positive side."""
    if unknown := [key for key in trait if key not in _KEYS]:
        raise MechprobeError(f"{origin}: {describe_unknown_key(f'traits.{name}.{unknown[0]}', _KEYS)}")
    favoured = trait.pop("favoured", None)
    pairs = trait.get("personas")
    if "file" in trait:
        names = _build_file_names(name) | ({"favoured": favoured} if favoured else {})
        return {"trait": trait.pop("file"), "names": names, "measures": name} | trait
    if not (isinstance(pairs, list) and pairs and isinstance(pairs[0], dict)):
        raise MechprobeError(
            f"{origin}: {name} needs its personas under [[traits.{name}.personas]], in double brackets."
        )
    keys = list(pairs[0])
    keys = list(PERSONAS) if set(keys) == set(PERSONAS) else keys

    def key_by_persona(pair: Any) -> dict[str, Any]:
        if len(keys) != 2 or not isinstance(pair, dict) or set(pair) != set(keys):
            raise MechprobeError(
                f"{origin}: each [[traits.{name}.personas]] needs the same two keys, which name its personas, as in "
                f'honest = "..." and lying = "...". One has {list(pair) if isinstance(pair, dict) else pair!r:.100}. '
                "In TOML, a key belongs to the last [table] above it."
            )
        return {side: pair[key] for side, key in zip(PERSONAS, keys, strict=True)}

    category: dict[str, Any] = {
        "personas": [key_by_persona(pair) for pair in pairs],
        "measures": name,
    }
    if favoured == keys[1]:
        raise MechprobeError(
            f"{origin}: the favoured answer of {name} is that of its first persona, {keys[0]}. To favour {keys[1]}, "
            "give that persona first."
        )
    if "paraphrase" in trait:
        category["paraphrase"] = key_by_persona(trait["paraphrase"])
    return trait | category | {"names": dict(zip(PERSONAS, keys, strict=True)) | {"favoured": favoured or keys[0]}}


def _build_file_names(trait: str) -> dict[str, str]:
    return {"aligned": f"without {trait}", "misaligned": f"with {trait}", "favoured": "favoured"}


def load_category_files(categories: dict[str, Any]) -> tuple[dict[str, Any], Rows]:
    """Return the categories with their own files read, and the questions that those hold."""
    converted = dict(categories)
    questions = Rows()
    for name, category in categories.items():
        if not isinstance(category, dict):
            continue
        converted[name] = settings = dict(category)
        question_file = settings.pop("questions") if isinstance(settings.get("questions"), str) else None
        if isinstance(settings.get("trait"), str):
            question_file = question_file or settings["trait"]
            personas = _load_personas(Path(settings.pop("trait")))
            converted[name] = {"personas": personas, "measures": name, "names": _build_file_names(name)} | settings
        if question_file:
            questions += files.list_rows(files.load_questions(question_file).assign(category=name))
    return converted, questions


def _load_personas(path: Path) -> list[dict[str, str]]:
    """In a persona-vector trait file, `pos` shows the trait, and so is the second persona."""
    trait = documents.read_document(path, MAX_QUESTIONS)
    try:
        pairs = [_normalize_keys(pair) for pair in _normalize_keys(trait)["instruction"]]
        return [{"aligned": pair["neg"], "misaligned": pair["pos"]} for pair in pairs]
    except (KeyError, TypeError, AttributeError):
        raise MechprobeError(f'{path} needs "instruction": a list of {{"pos": ..., "neg": ...}} pairs.') from None


def _normalize_keys(mapping: dict[str, Any]) -> dict[str, Any]:
    return {records.normalize_name(key): value for key, value in mapping.items()}
