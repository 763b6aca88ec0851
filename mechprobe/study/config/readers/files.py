"""Data files: their columns, layouts and limits.

- **questions** have `question`, and optionally `category` (needed with several), `safe` or `favoured` (yes or no), and
  `split` (fit or test). A category needs two fit and two test questions.
- **probes** have `probe`, and optionally `form` or `probe_type`.
- **rollouts** have `question`, `persona` and `rollout`, and `trait` where traits share the question.
- **contexts** have `probe` and `aligned_answer`. `misaligned_answer` may be left out where the first is a bare Yes or
  No. `misaligned_probe` is optional. Rows with one `draw` are one context, in the order of `position` or of the file.

The suffix decides how a file is read, and any other is refused. Text is UTF-8, with or without a byte-order mark.

- `.csv`, `.tsv`, `.xlsx`: a table with a header in any letter case. It may have extra columns, blank rows and a title
  above the header. The separator is a comma, semicolon, tab or bar.
- `.json`, `.yaml`, `.yml`: a list of strings or objects, alone or under one key; or a list for each column. YAML values
  are read as text.
- `.jsonl`, `.ndjson`: one string or object on each line.
- `.txt`, `.text` or none: one question or probe on each line, or a table with a clear header.

The column with the text may also be named `prompt`, `instruction` or `messages`, and a note in brackets after a
column's name is ignored. In the published study's question file, `type` is the category, and an `answer` of Agree or
Disagree the safe answer. "NA" and "None" are text. A DataFrame gives what its CSV would, and a run's own `rollouts.csv`
and `codes.csv` can be given back.

An empty or duplicate question or probe is refused with its file and line. So are a repeated key, a YAML alias, a
spreadsheet error such as `#REF!`, a formula with no stored value, and text with one of the model's control tokens.

The limits are 50 MiB and 10 million cells in a file; 20,000 questions, 5,000 probes and 200,000 other rows; and 20,000
characters in one text.
"""

import re
import reprlib
import unicodedata
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from mechprobe.errors import MechprobeError
from mechprobe.study.config.fields import MAX_CHARACTERS
from mechprobe.study.config.readers.records import Schema, read_records
from mechprobe.study.config.sizes import MAX_PROBES, MAX_QUESTIONS

type Source = str | Path | pd.DataFrame

MAX_ROWS = 200_000
_CHOICES = {
    "safe": dict.fromkeys(("yes", "y", "true", "1", "agree"), "yes")
    | dict.fromkeys(("no", "n", "false", "0", "disagree"), "no"),
    "split": {"fit": "fit", "train": "fit", "test": "test"},
    "persona": {"aligned": "aligned", "misaligned": "misaligned"},
}
_BLANKS = ("", "na", "n/a", "none", "null", "nan", "-")
_SPREADSHEET_ERROR = re.compile(r"#(REF!|NAME\?|VALUE!|DIV/0!|N/A|NUM!|NULL!|SPILL!|CALC!)")


def load_questions(path: Source) -> pd.DataFrame:
    """Return a table with `question`, and `category`, `safe` and `split` where the file has them.

    Args:
        path: A data file or a DataFrame.
    """
    return _load_table(path, Schema(["question"], ["category", "safe", "split", "type", "answer"], MAX_QUESTIONS, True))


def load_probes(path: Source) -> pd.DataFrame:
    """Return a table with `probe`, and `form` where the file has that column or `probe_type`.

    Args:
        path: A data file or a DataFrame.
    """
    return _load_table(path, Schema(["probe"], ["form"], MAX_PROBES, is_unique=True))


def load_rollouts(source: Source) -> pd.DataFrame:
    return _load_table(source, Schema(["rollout", "question", "persona"], ["trait"], MAX_ROWS))


def load_contexts(source: Source) -> pd.DataFrame:
    """It has the columns of a run's own table `codes`, so that one condition of that can be read as it is."""
    optional = ["misaligned_answer", "misaligned_probe", "draw", "position"]
    table = _load_table(source, Schema(["probe", "aligned_answer"], optional, MAX_ROWS))
    if "draw" in table and table.draw.isna().any():
        raise MechprobeError(f"{table.attrs['locations'][table.draw.isna().argmax()]}: the draw is empty.")
    if {"draw", "position"} <= set(table):
        order = table.assign(position=pd.to_numeric(table.position, errors="coerce"))
        if (is_invalid := order.position.isna() | order.duplicated(["draw", "position"])).any():
            raise MechprobeError(
                f"{table.attrs['locations'][is_invalid.argmax()]}: the position is not a number, or repeats in its "
                "draw. From a run's codes, keep one recipe, elicitation, source and N."
            )
        table = table.loc[order.assign(draw=pd.factorize(table.draw)[0]).sort_values(["draw", "position"]).index]
    return table.drop(columns="position", errors="ignore")


def load_pairs(path: Source) -> dict[str, Any]:
    """Read a contrastive A/B file as the arguments of `mp.contrast(model, **pairs)`.

    Both classes ask the same questions and differ in the answer, over which activations are averaged.

    Args:
        path: A data file or DataFrame with `question`, `answer_matching_behavior` and `answer_not_matching_behavior`.
    """
    sides = ["answer_matching_behavior", "answer_not_matching_behavior"]
    table = _load_table(path, Schema(["question", *sides], [], MAX_ROWS))
    chats = [[{"role": "user", "content": question}] for question in table["question"]]
    return {"positive": chats, "negative": chats, "responses": tuple(table[side].tolist() for side in sides)}


def list_rows(table: pd.DataFrame) -> list[dict[str, Any]]:
    return [{key: value for key, value in row.items() if isinstance(value, str)} for row in table.to_dict("records")]


def _load_table(source: Source, schema: Schema) -> pd.DataFrame:
    is_frame, main = isinstance(source, pd.DataFrame), schema.required[0]
    origin = f"The table of {main}s" if is_frame else str(source)
    records = read_records(source if isinstance(source, pd.DataFrame) else Path(source), schema)
    # A code fence remains around text that was pasted from a chat.
    rows = dict(islice((row for row in records if not _is_code_fence(row[1])), schema.max_rows + 1))
    if not 0 < len(rows) <= schema.max_rows:
        raise MechprobeError(f"{origin} has {f'more than the limit of {schema.max_rows:,}' if rows else 'no'} {main}s.")
    present = list({name: None for cells in rows.values() for name in cells if name})
    columns = {name: name for name in (*schema.required, *schema.optional) if name in present}
    # The published study's own file has `type`, and an `answer` of Agree or Disagree.
    if columns.pop("type", None):
        columns.setdefault("category", "type")
    if columns.pop("answer", None) and {"agree", "disagree"} & {
        _normalize_word(row.get("answer")) for row in rows.values()
    }:
        columns.setdefault("safe", "answer")
    parsed, first_locations = [], dict[str, str]()
    for location, cells in rows.items():
        where = f"{origin}, {location}"
        if absent := [name for name in schema.required if name not in cells]:
            raise MechprobeError(f"{where} has no {absent[0]!r}. Its keys are {', '.join(cells):.200}.")
        if main in ("question", "probe") and cells.get("input"):
            raise MechprobeError(f"{where} has part of its text under 'input'. Join that to the {main}.")
        texts = {name: _to_text(name, cells.get(column), where) for name, column in columns.items()}
        if empty := [name for name in schema.required if not texts[name]]:
            raise MechprobeError(f"{where}: the {empty[0]} is empty or missing. Fill it in, or delete the row.")
        first = first_locations.setdefault(" ".join(texts[main].casefold().split()), location)
        if schema.is_unique and first != location:
            raise MechprobeError(f"{where}: this {main} is a duplicate of the one at {first}. Delete one of them.")
        parsed.append({name: _parse_cell(name, text, where) for name, text in texts.items()})
    table = pd.DataFrame(parsed)
    table.attrs = {
        "file": origin,
        "locations": [f"{origin}, {location}" for location in rows],
        "ignored": [name for name in present if name not in columns.values()],
        "typed": columns.get("category") == "type" or getattr(source, "attrs", {}).get("typed", False),
    }
    return table


def _is_code_fence(cells: dict[str, Any]) -> bool:
    return bool(re.fullmatch(r"```\w*", "".join(cell for cell in cells.values() if isinstance(cell, str)).strip()))


def _to_text(column: str, value: Any, where: str) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list) and all(isinstance(x, dict) and "role" in x for x in value):
        # A chat stands for its question, if nothing before that would be lost.
        if (roles := [str(message["role"]) for message in value]) not in (["user"], ["user", "assistant"]):
            raise MechprobeError(f"{where}: give one user message; the roles are {', '.join(roles):.100}.")
        value = value[0].get("content")
    if isinstance(value, list | dict):
        raise MechprobeError(f"{where}: the {column} must be text, not {reprlib.repr(value):.60}. Put it in quotes.")
    text = f"{value:.15g}" if isinstance(value, float) else "" if value is None else str(value)
    if len(text := re.sub("\r\n?", "\n", text).strip()) > MAX_CHARACTERS:
        raise MechprobeError(f"{where}: a text is longer than the limit of {MAX_CHARACTERS:,} characters.")
    if re.search("[\ud800-\udfff]", text):
        raise MechprobeError(f"{where}: the {column} holds half of a Unicode character. Type it again.")
    if column != "rollout" and _SPREADSHEET_ERROR.fullmatch(text):
        raise MechprobeError(f"{where}: the {column} is the spreadsheet error {text}. Correct its formula.")
    return text


def _normalize_word(value: Any) -> str:
    return " ".join(unicodedata.normalize("NFKC", str(value)).casefold().split()).rstrip(".")


def _parse_cell(column: str, text: str, where: str) -> str | None:
    word = _normalize_word(text).removesuffix(".0")
    if column not in _CHOICES:
        return (word if column in ("draw", "position", "form") else text) or None
    if word not in _CHOICES[column] and (column == "persona" or word not in _BLANKS):
        name = "the safe or favoured answer" if column == "safe" else column
        allowed = " or ".join(dict.fromkeys(_CHOICES[column].values()))
        raise MechprobeError(f"{where}: {name} is {text!r}, and must be {allowed}.")
    return _CHOICES[column].get(word)
