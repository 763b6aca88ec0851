"""Text files and the JSON, YAML and TOML documents in them. YAML scalars stay text, and no key may repeat."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from mechprobe.errors import MechprobeError

MAX_BYTES = 50 * 2**20
# A line that ends a whole item: it is short, or it ends a sentence and is not where a writer folds at column 80.
_ITEM_END = re.compile(r"^.{1,60}$|^(?!(?=.{81}).{0,80} \S+$).*[?.!]\s*$")
_MAX_EVENTS_PER_ITEM = 16


def require_within_size_limit(path: Path, byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise MechprobeError(f"{path} is larger than the limit of {MAX_BYTES // 2**20} MiB.")


def read_text(path: Path) -> str:
    try:
        require_within_size_limit(path, path.stat().st_size)
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise MechprobeError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise MechprobeError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel, 'CSV UTF-8').")
    return text


def read_document(path: Path, max_items: int) -> Any:
    """Read a YAML or JSON file. Reading YAML stops at the first list with more than `max_items` items."""
    if path.suffix.lower() in (".yaml", ".yml"):
        return parse_text("YAML", lambda text: _load_yaml(text, max_items), read_text(path), path)
    return parse_text("JSON", load_json, read_text(path), path)


def parse_text(language: str, parser: Callable[[str], Any], text: str, location: str | Path) -> Any:
    try:
        return parser(text)
    except RecursionError:
        raise MechprobeError(f"{location} is nested too deeply to read. Give a flat list.") from None
    except MechprobeError as error:
        raise MechprobeError(f"{location}: {error}") from None
    except (ValueError, yaml.YAMLError) as error:
        raise MechprobeError(f"{location} is not valid {language}: {' '.join(str(error).split())[:300]}.") from None


def build_mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise MechprobeError(f"the key {key!r:.60} is repeated. Delete one, or start a new item there.")
    return mapping


load_json = json.JSONDecoder(object_pairs_hook=build_mapping).decode


def _load_yaml(text: str, max_items: int) -> Any:
    events: Iterator[tuple[int, Any]] = enumerate(yaml.parse(text, yaml.CBaseLoader))
    lines = text.split("\n")

    def read_items(*, is_list: bool) -> Iterator[Any]:
        for index, (event_count, event) in enumerate(events):
            start, end = event.start_mark.line, event.end_mark.line
            where = f"line {start + 1}"
            if isinstance(event, yaml.CollectionEndEvent):
                return
            if (is_list and index >= max_items) or event_count > _MAX_EVENTS_PER_ITEM * max_items:
                raise MechprobeError(f"at {where}, a list is longer than the limit of {max_items:,} items.")
            if isinstance(event, yaml.AliasEvent) or getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
                raise ValueError(f"{where} has an alias or a tag; write the value out")
            if isinstance(event, yaml.SequenceStartEvent):
                yield list(read_items(is_list=True))
            elif isinstance(event, yaml.MappingStartEvent):
                flat = list(read_items(is_list=False))
                yield build_mapping(list(zip(map(str, flat[::2]), flat[1::2], strict=True)))
            elif isinstance(event, yaml.ScalarEvent):
                if is_list and not event.style and any(map(_ITEM_END.search, lines[start:end])):
                    raise MechprobeError(f"the item at {where} runs on to the next line. Add a dash there, or quotes.")
                yield None if not event.style and event.value in ("", "~", "null") else event.value

    if len(documents := list(read_items(is_list=False))) > 1:
        raise ValueError("it has several documents; join them into one list")
    return documents[0] if documents else None
