"""study.toml and the files that it names, gathered into one Study."""

from __future__ import annotations

import tomllib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from pydantic import TypeAdapter, ValidationError

from mechprobe.errors import MechprobeError
from mechprobe.study.config import traits
from mechprobe.study.config.answers import build_instructions
from mechprobe.study.config.extensions import Extensions, extract_extensions
from mechprobe.study.config.key_errors import describe_unknown_key, describe_validation_error
from mechprobe.study.config.readers import documents, files
from mechprobe.study.config.settings import Probe, Settings
from mechprobe.study.config.sizes import Sizes

BUNDLED = Path(__file__).parent / "data"
STUDY_FILE = "study.toml"
_KEYS = [*Settings.model_fields, "traits", "forms"]
_LOADERS = {"probes": files.load_probes, "rollouts": files.load_rollouts, "contexts": files.load_contexts}
_DIRECTORY_KEYS = ("model", "reader", "adapter")  # a value that is no directory is a name on the hub
_FILE_KEYS = ("vector", "trait", "file", "questions", *_LOADERS)


class Study(Settings):
    """A study's settings, with its data files read in. Get one from `Study.load`; its attributes are a study file's
    keys.
    """

    _explicit_keys: frozenset[str] | None = None  # those that its author set, as in "sizes.n"; None for all
    _extensions: Extensions = Extensions()

    @property
    def extensions(self) -> Extensions:
        """The recipes, readouts and judges that were passed as Python objects. A run directory does not hold them."""
        return self._extensions

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Study) and all(getattr(self, key) == getattr(other, key) for key in Study.model_fields)

    def is_default(self, key: str) -> bool:
        """Whether a key, such as `model` or `sizes.draws`, was left to the preset."""
        return self._explicit_keys is not None and key not in self._explicit_keys

    @classmethod
    def load(cls, path: str | Path | None = None, **changes: Any) -> Study:
        """Read a study file. Whatever it leaves out comes from the bundled study.

        Args:
            path: A `study.toml` or its directory; by default the bundled study.
            **changes: Keys that override the file, as in `preset="smoke"`. Three of them also take Python objects,
                which a run needs again only to add draws. An item of `recipes` may be a function from a draw to an
                `AnswerCode`, or `{"name": function}`. An item of `outcomes` may be `{"name": readout}`; a change to its
                code, attributes or globals is noticed, and one inside another module is not. A value in `judges` may be
                a function `score(question, answer)`.
        """
        return read_study(path, changes).study

    @classmethod
    def parse_settings(cls, settings: dict[str, Any], origin: str) -> Study:
        """Validate `settings`. An error names `origin` and the key."""
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            raise MechprobeError(f"{origin}: {describe_validation_error(error)}") from None

    def replace(self, **changes: Any) -> Study:
        """Return a copy with some settings changed.

        Args:
            **changes: As for `load`. `sizes` may name only the sizes that change.
        """
        if changes.get("preset", self.preset) != self.preset:
            raise MechprobeError("A preset is chosen on loading: mp.Study.load(path, preset=...).")
        return _apply_changes(self, changes)


class LoadedStudy(NamedTuple):
    study: Study
    ignored_columns: dict[str, list[str]]  # by data file


def read_study(location: str | Path | None, changes: dict[str, Any]) -> LoadedStudy:
    """Whatever the file at `location` leaves out comes from the bundled study."""
    changes = {key: value.tolist() if hasattr(value, "tolist") else value for key, value in changes.items()}
    path = Path(location or BUNDLED)
    path = path / STUDY_FILE if path.is_dir() else path
    in_file = _resolve_paths(_read_toml(path), path.parent) if location else {}
    loaded = _merge_settings(in_file, changes, str(path) if location else "The bundled study", set())
    loaded.study._explicit_keys = _list_keys(in_file) | _list_keys(changes)
    return loaded


def _resolve_paths(value: Any, directory: Path, key: str = "") -> Any:
    """Return nested settings with each path taken from `directory`, so that workers and later commands find it."""
    if isinstance(value, dict) and not (key.endswith("template") or key == "sizes" or value.get("base_url")):
        is_persona = key == "personas" or key == "paraphrase"  # whose keys are the user's names for its prompts
        return {name: _resolve_paths(inner, directory, "" if is_persona else name) for name, inner in value.items()}
    if isinstance(value, list | tuple) and key == "personas":
        return [_resolve_paths(inner, directory, key) for inner in value]
    if isinstance(value, str | Path) and key in _DIRECTORY_KEYS:
        return str((directory / value).resolve() if str(value).strip() and (directory / value).is_dir() else value)
    if isinstance(value, str | Path) and (key in _FILE_KEYS or (key == "function" and ".py:" in str(value))):
        return str((directory / value).absolute())
    return value


def _list_keys(settings: dict[str, Any]) -> frozenset[str]:
    return frozenset([*settings, *(f"sizes.{key}" for key in dict(settings.get("sizes", {})))])


def _apply_changes(study: Study, changes: dict[str, Any]) -> Study:
    """What was derived from a changed setting is derived again."""
    current = study.model_dump()
    current["sizes"] = {key: size for key, size in current["sizes"].items() if not study.is_default(f"sizes.{key}")}
    if "draws" in dict(changes.get("sizes", {})) and study._explicit_keys is None:
        del current["sizes"]["comparison_draws"]
    if study.instructions == build_instructions(study.answers):
        del current["instructions"]
    if isinstance(changes.get("categories", changes.get("traits")), list | dict):
        names = [*changes.get("categories", ()), *changes.get("traits", ())]
        kept = [question for question in current["questions"] if question["category"] in names]
        added = [name for name in names if name not in study.categories and isinstance(name, str)]
        current["questions"] = kept + [row for row in load_bundled_rows("questions") if row["category"] in added]
        if study.is_default("sources"):
            del current["sources"]
    if study.is_default("recipes") and "recipes" not in changes and {"contexts", "categories", "traits"} & set(changes):
        del current["recipes"]
    if study.is_default("outcomes") and "judges" in changes:
        del current["outcomes"]
    changed = _merge_settings(current, changes, "Study", {*study.recipes, *study.outcomes}).study
    changed._explicit_keys = None if study._explicit_keys is None else study._explicit_keys | _list_keys(changes)
    changed._extensions = study.extensions | changed.extensions
    return changed


def _merge_settings(base: dict[str, Any], changes: dict[str, Any], origin: str, known_names: set[str]) -> LoadedStudy:
    if unknown := [key for key in base | changes if key not in _KEYS]:  # first, as it may be why a file does not fit
        raise MechprobeError(f"{origin}: {describe_unknown_key(unknown[0], _KEYS)}")
    bundled = _read_toml(BUNDLED / STUDY_FILE)
    ignored_columns = {}
    base = _expand_traits(base, bundled, origin)
    changes = _expand_traits(_resolve_paths(changes, Path()), bundled, origin)
    settings = {"categories": bundled["categories"]} | base | changes
    if isinstance(base.get("sizes"), dict) and isinstance(changes.get("sizes"), dict | Sizes):
        settings["sizes"] = base["sizes"] | dict(changes["sizes"])
    if "model" in changes and settings["model"] != base.get("model"):
        settings["revision"] = changes.get("revision")  # a revision belongs to its model

    def load_table(key: str, load: Callable[[files.Source], pd.DataFrame]) -> pd.DataFrame | None:
        table = _load_table(key, settings.get(key), load)
        if table is not None and "file" in table.attrs:
            ignored_columns[table.attrs["file"]] = table.attrs["ignored"]
        return table

    defined = bundled["categories"] | (base["categories"] if isinstance(base.get("categories"), dict) else {})
    categories, questions = traits.load_category_files(_select_categories(settings["categories"], defined, origin))
    unfilled = [name for name in categories if all(question["category"] != name for question in questions)]
    if (table := load_table("questions", files.load_questions)) is not None:
        # Rows of a category that a keyword has just left out are skipped, and not refused.
        known = list(categories | defined if "categories" in changes else categories)
        rows = _assign_categories(_share_questions(table, unfilled, categories), unfilled, known)
        questions += [row for row in rows if row["category"] in categories]
    elif "questions" not in settings:
        questions += [row for row in load_bundled_rows("questions") if row["category"] in unfilled]
    elif isinstance(settings["questions"], list | tuple):
        questions += settings["questions"]
    else:
        questions = settings["questions"]  # for `Study` to refuse
    settings = {"probes": load_bundled_rows("probes")} | settings | {"categories": categories, "questions": questions}
    for key, load in _LOADERS.items():
        if (table := load_table(key, load)) is not None:
            settings[key] = files.list_rows(table)
    if isinstance(settings["probes"], int):
        raise MechprobeError(f"{origin}: probes names a file. To set how many are used, put probes under [sizes].")
    if (forms := settings.pop("forms", None)) is not None:
        settings["probes"] = _filter_forms(settings["probes"], forms, origin)
    try:
        extensions = extract_extensions(settings, known_names)
    except MechprobeError as error:
        raise MechprobeError(f"{origin}: {error}") from None
    study = Study.parse_settings(settings, origin)
    study._extensions = extensions
    return LoadedStudy(study, ignored_columns)


def _share_questions(questions: pd.DataFrame, unfilled: list[str], categories: dict[str, Any]) -> pd.DataFrame:
    """Where each category in need of questions is a trait of its own, they all get those that name no category."""
    measured = {categories[name].get("measures") for name in unfilled if isinstance(categories[name], dict)}
    if "category" not in questions and len(measured) == len(unfilled) > 1:
        return pd.concat([questions.assign(category=name) for name in unfilled])
    return questions


def _expand_traits(settings: dict[str, Any], bundled: dict[str, Any], origin: str) -> dict[str, Any]:
    """Each of its `traits` becomes a category, after any others that it has."""
    if "traits" not in settings:
        return settings
    rest = dict(settings)
    from_traits = traits.convert_traits(rest.pop("traits"), origin)
    others = _select_categories(rest.get("categories", {}), bundled["categories"], origin)
    if duplicates := set(from_traits) & set(others):
        raise MechprobeError(f"{origin}: {min(duplicates)!r} names both a trait and a category. Rename one.")
    return rest | {"categories": others | from_traits}


@cache
def load_bundled_rows(kind: str) -> list[dict[str, Any]]:
    """Return the bundled `questions` or `probes`."""
    return files.list_rows((files.load_probes if kind == "probes" else files.load_questions)(BUNDLED / f"{kind}.csv"))


def _select_categories(categories: Any, defined: dict[str, Any], origin: str) -> dict[str, Any]:
    """Categories are defined in place, or picked by name."""
    if isinstance(categories, dict):
        return categories
    if isinstance(categories, list) and all(isinstance(name, str) and name in defined for name in categories):
        return {name: defined[name] for name in categories}
    raise MechprobeError(
        f"{origin}: categories must be tables by name, as in [[categories.medical.personas]], or a list of "
        f"known ones ({', '.join(defined)})."
    )


def _load_table(key: str, value: Any, load: Callable[[files.Source], pd.DataFrame]) -> pd.DataFrame | None:
    """A file's name, a list of texts or a DataFrame. Anything else is left for `Study` to judge."""
    if isinstance(value, str | Path):
        return load(value)
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple) and all(isinstance(text, str) for text in value):
        return load(pd.DataFrame({key.removesuffix("s"): value})) if value else None
    return load(value) if isinstance(value, pd.DataFrame) else None


def _filter_forms(given: Any, forms: Any, origin: str) -> list[Probe]:
    try:
        probes = TypeAdapter(list[Probe]).validate_python(given)
    except ValidationError as error:
        raise MechprobeError(f"{origin}: probes: {describe_validation_error(error)}") from None
    known = sorted({probe.form for probe in probes})
    if not isinstance(forms, list) or any(str(form).casefold() not in known for form in forms):
        raise MechprobeError(f"{origin}: forms must be a list drawn from the probes' forms, {known}.")
    return [probe for probe in probes if probe.form in [str(form).casefold() for form in forms]]


def _read_toml(path: Path) -> dict[str, Any]:
    return dict(documents.parse_text("TOML", tomllib.loads, documents.read_text(path), path))


def _assign_categories(table: pd.DataFrame, unfilled: list[str], categories: list[str]) -> list[dict[str, Any]]:
    """Category names match whatever their case. With one category in need of questions, rows need not name it.

    A column `type` that never names the study's only category is about something else.
    """
    by_case = {name.casefold(): name for name in categories}
    rows = files.list_rows(table)
    any_known = any(row.get("category", "").casefold() in by_case for row in rows)
    locations = table.attrs.get("locations", ())
    for row, location in zip(
        rows, locations if len(locations) == len(rows) else ["questions"] * len(rows), strict=True
    ):
        named = row.get("category", unfilled[0] if len(unfilled) == 1 else "")
        if table.attrs.get("typed") and named.casefold() not in by_case and len(categories) == 1 and not any_known:
            named = categories[0]
        if named.casefold() not in by_case:
            problem = f"the study has no category {named!r}" if named else "the question has no category"
            raise MechprobeError(f"{location}: {problem}. The study's categories are {', '.join(categories)}.")
        row["category"] = named if named in categories else by_case[named.casefold()]
    return rows
