"""The rows of a data file or a DataFrame. A file's suffix selects its parser."""

import csv
import io
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from python_calamine import CalamineError, CalamineWorkbook

from mechprobe.errors import MechprobeError
from mechprobe.runs.csv_tables import unescape_formula
from mechprobe.study.config.readers import documents

type Record = tuple[str, dict[str, Any]]  # a row's location in its file, and its cells by column

_HEADER_ROWS = 50  # that are searched for the header
_MAX_SHEET_CELLS = 10_000_000
_ALIASES = {"probe_type": "form", "questions": "question", "probes": "probe"}
_ALIASES |= dict.fromkeys(("safe_answer", "favoured", "favored"), "safe")
_TEXT_COLUMN_ALIASES = ("prompt", "instruction", "messages")  # other tools' names for the questions or probes
_FILLED_CELL = re.compile(r'<c r="([A-Z]+)(\d+)"[^>]*(?<!/)>(?!</c>)')
# An empty stored value is valid only in a formula of type "str".
_UNSAVED_FORMULA = re.compile(
    r'<c r="(\w+)"(?:([^>]*t="str")|(?![^>]*t="str"))[^>]*>'
    r"\s*<f\b[^>]*>(?:[^<]*</f>)?\s*(?(2)|(?:<v ?/>|<v></v>)?)\s*</c>"
)


class Schema(NamedTuple):
    """The columns to look for. The first required one is the main text."""

    required: Sequence[str]
    optional: Sequence[str]
    max_rows: int
    is_unique: bool = False

    def normalize_names(self, header: Iterable[object]) -> list[str]:
        """A note in brackets is dropped from a known name, as in 'Split (fit/test)'."""
        names = [normalize_name(cell) for cell in header]
        for index, name in enumerate(names):
            bare_name = normalize_name(re.sub(r"_?(\(.*\)|\[.*\])$|(?<=safe)\?$|(?<=answer)\?$", "", name))
            if bare_name in (*self.required, *self.optional) and bare_name not in names:
                names[index] = bare_name
        alias = next((name for name in _TEXT_COLUMN_ALIASES if name in names), None)
        if len(self.required) == 1 and self.required[0] not in names and alias:
            names[names.index(alias)] = self.required[0]
        return names


def normalize_name(cell: object) -> str:
    name = re.sub(r"[\s-]+", "_", str(cell).strip().casefold())
    return _ALIASES.get(name, name)


def read_records(source: Path | pd.DataFrame, schema: Schema) -> Iterator[Record]:
    if isinstance(source, pd.DataFrame):
        table = source.reset_index([name for name in source.index.names if name and name not in source])
        cells = table.head(schema.max_rows + 1).astype(object)
        return _apply_header([table.columns, *cells.where(cells.notna(), "").to_numpy()], 0, "The DataFrame", schema)
    match source.suffix.lower():
        case ".xlsx":
            return _read_workbook(source, schema)
        case ".json" | ".yaml" | ".yml":
            return _read_document(source, schema)
        case ".jsonl" | ".ndjson":
            return (
                (line, _as_cells(documents.parse_text("JSON", documents.load_json, text, f"{source}, {line}"), schema))
                for line, text in _enumerate_lines(documents.read_text(source))
            )
        case ".csv" | ".tsv" | ".txt" | ".text" | "" as suffix:
            return _read_delimited(source, schema, may_be_list=suffix not in (".csv", ".tsv"))
    raise MechprobeError(
        f"mechprobe does not read {source.suffix} files such as {source}. Save it as .csv, .tsv, .xlsx, .json, .jsonl "
        f"or .yaml, or as .txt with one {schema.required[0]} on each line."
    )


def _enumerate_lines(text: str) -> Iterator[tuple[str, str]]:
    return ((f"line {number}", line.strip()) for number, line in enumerate(io.StringIO(text), start=1) if line.strip())


def _as_cells(item: Any, schema: Schema) -> dict[str, Any]:
    if not isinstance(item, dict):
        return {schema.required[0]: item}
    return documents.build_mapping(list(zip(schema.normalize_names(item), item.values(), strict=True)))


def _read_document(path: Path, schema: Schema) -> Iterator[Record]:
    items, main = documents.read_document(path, schema.max_rows), schema.required[0]
    keys = f" Its keys are {', '.join(items):.200}." if isinstance(items, dict) else ""
    if isinstance(items, dict):
        # A table of columns has a list under each key, or a mapping from row labels as pandas writes it.
        cells, known = _as_cells(items, schema), (*schema.required, *schema.optional)
        lists = {name: dict(enumerate(value)) for name, value in cells.items() if isinstance(value, list)}
        columns = {name: value for name, value in cells.items() if isinstance(value, dict)} | lists
        texts = columns.pop(main, None) or columns.pop(next(iter(lists)) if len(lists) == 1 else "", {})
        ragged = {name for name, column in columns.items() if column.keys() != texts.keys()}
        if texts and (name := min(ragged.intersection(known), default=None)):
            raise MechprobeError(f"{path}: {name!r} must have one value for each {main}.")
        ignored = {f"single_{name}": None for name in schema.optional if name in cells.keys() - columns.keys()}
        items = texts and [
            {name: columns[name][row] for name in columns if name not in ragged} | ignored | _as_cells(text, schema)
            for row, text in islice(texts.items(), schema.max_rows + 1)
        ]
    if not isinstance(items, list):
        raise MechprobeError(f"{path} must hold one list of {main}s.{keys}")
    return ((f"item {number}", _as_cells(item, schema)) for number, item in enumerate(items, start=1))


def _read_workbook(path: Path, schema: Schema) -> Iterator[Record]:
    try:
        with zipfile.ZipFile(path) as archive:
            documents.require_within_size_limit(path, sum(part.file_size for part in archive.infolist()))
            for name in filter(re.compile(r"xl/worksheets/[^/]+\.xml").fullmatch, archive.namelist()):
                _require_readable_sheet(f"{path}, {Path(name).stem}", archive.read(name).decode(errors="replace"))
        with CalamineWorkbook.from_path(path) as workbook:
            sheets = [workbook.get_sheet_by_name(name, load_merged_cells=True) for name in workbook.sheet_names]
    except (zipfile.BadZipFile, CalamineError):
        raise MechprobeError(f"{path} is not an Excel workbook. Save it again as .xlsx, with no password.") from None
    except OSError as error:
        raise MechprobeError(f"Cannot read {path}: {error.strerror}.") from None
    tables = {}
    for sheet in sheets:
        values = sheet.to_python(skip_empty_area=False, preserve_errors=True)
        rows = [[getattr(cell, "value", cell) for cell in row] for row in values]  # an error cell becomes its text
        if header := _find_header([list(map(str, row)) for row in rows[: 2 * _HEADER_ROWS]], schema):
            names = dict(enumerate(schema.normalize_names(rows[header.row_index])))
            for (top, column), (bottom, _) in sheet.merged_cell_ranges:
                if top > header.row_index and names.get(column) not in (None, schema.required[0]):
                    for row in filter(any, rows[top + 1 : bottom + 1]):
                        row[column] = rows[top][column]
            tables[sheet.name] = _apply_header(rows[header.row_index :], header.row_index + 1, path, schema)
    if len(tables) > 1:
        raise MechprobeError(f"{path} has {schema.required[0]}s on the sheets {', '.join(tables)}. Keep them on one.")
    if not tables:
        raise _describe_missing_header(path, schema)
    return tables.popitem()[1]


def _require_readable_sheet(path: str, xml: str) -> None:
    """calamine allocates the whole rectangle around the filled cells, and reads an unsaved formula as empty."""
    if formula := _UNSAVED_FORMULA.search(xml):
        raise MechprobeError(f"{path}: the formula in {formula[1]} has no stored value. Open the file and save it.")
    width = height = 0
    for letters, row in map(re.Match.groups, _FILLED_CELL.finditer(xml)):
        width, height = max(width, int(letters, 36) * 26 // 36), max(height, int(row))  # the width is an upper bound
        if width * height > _MAX_SHEET_CELLS:
            raise MechprobeError(f"{path} extends to {letters}{row}, past the limit of {_MAX_SHEET_CELLS:,} cells.")


def _read_delimited(path: Path, schema: Schema, *, may_be_list: bool) -> Iterator[Record]:
    """A file that `may_be_list` is a table only if its header is beyond doubt."""
    lines = io.StringIO(text := documents.read_text(path)).readlines()
    if may_be_list and re.match(r'\s*(\[\s*["{]|\{\s*")', text) and text.rstrip().endswith(("]", "}")):
        raise MechprobeError(f"{path} looks like JSON. Name it .json or .jsonl.")
    candidates = []
    for delimiter in ",;\t|":
        rows = [next(csv.reader([line[:4096]], delimiter=delimiter, skipinitialspace=True)) for line in lines[:100]]
        if header := _find_header(rows, schema):
            candidates.append((header, delimiter))
    header, delimiter = max(candidates, key=lambda candidate: candidate[0].rank, default=(None, ""))
    if may_be_list and not (header and header.is_certain):
        return ((line, {schema.required[0]: text}) for line, text in _enumerate_lines(text))
    if header is None:
        raise _describe_missing_header(path, schema)
    reader = csv.reader(lines[header.row_index :], delimiter=delimiter, skipinitialspace=True, strict=True)
    is_from_run = re.search(r"split.*rollout|recipe.*aligned_answer", lines[header.row_index])

    def parse_rows() -> Iterator[list[str]]:
        line_count = 0
        try:
            for row in reader:
                is_one_cell = header.width == 1 and any(map(str.strip, row[1:]))  # its delimiters are text
                cells = list(map(unescape_formula, row)) if is_from_run else row
                yield [lines[header.row_index + reader.line_num - 1]] if is_one_cell else cells
                yield from [[]] * (reader.line_num - line_count - 1)  # so that row numbers stay line numbers
                line_count = reader.line_num
        except csv.Error as error:
            raise MechprobeError(
                f"{path}, line {header.row_index + line_count + 1}: a quote is out of place ({error}). Put quotes "
                "around the whole cell, and double those inside it."
            ) from None

    return _apply_header(parse_rows(), header.row_index + 1, path, schema, unit="line")


class _Header(NamedTuple):
    rank: tuple[int, ...]
    row_index: int
    width: int
    is_certain: bool


def _find_header(rows: Sequence[Sequence[str]], schema: Schema) -> _Header | None:
    """Return the row that looks most like a header. What stands above it is a title, unless that holds questions."""
    filled = [(index, row) for index, row in enumerate(rows) if any(row)]
    candidates: list[_Header] = []
    for order, (index, row) in enumerate(filled):
        if index < _HEADER_ROWS and (names := set(schema.normalize_names(row))).issuperset(schema.required):
            known_count = len(names & {*schema.required, *schema.optional})
            is_regular = order + 1 < len(filled) and all(len(other) == len(row) for _, other in filled[order:])
            is_prose = any(len(cell.split()) > 2 or cell.strip().endswith((":", "?", ".")) for cell in row)
            has_question_above = any("".join(other).strip().endswith("?") for _, other in filled[:order])
            if known_count > 1 or not (has_question_above and (is_prose or candidates)):
                rank = known_count, is_regular and len(row) > 1, not is_prose, len(row), -index
                is_certain = known_count > 1 or (order == 0 and is_regular and not is_prose)
                candidates.append(_Header(rank, index, len(row), is_certain))
    return max(candidates, default=None)


def _describe_missing_header(path: Path, schema: Schema) -> MechprobeError:
    return MechprobeError(
        f"{path} has no header row with {' and '.join(map(repr, schema.required))}. Add one, or for a plain list with "
        f"one {schema.required[0]} on each line, save it as .txt."
    )


def _apply_header(
    rows: Iterable[Any], first_number: int, source: str | Path, schema: Schema, unit: str = "row"
) -> Iterator[Record]:
    """The first of `rows` is the header. Blank rows and repeats of it are skipped."""
    names = schema.normalize_names(header := next(rows := iter(rows)))
    if repeated := [name for name in filter(None, names) if names.count(name) > 1]:
        raise MechprobeError(f"{source}: the column {repeated[0]!r} stands twice. Rename one.")
    for number, row in enumerate(rows, start=first_number + 1):
        is_filled = [not isinstance(cell, str) or bool(cell.strip()) for cell in row]
        if any(is_filled[len(names) :]):
            raise MechprobeError(
                f"{source}, {unit} {number}: more cells than the header has. Name every column, and put quotes around "
                "text that holds the separator."
            )
        if any(is_filled) and list(map(normalize_name, row)) != list(map(normalize_name, header)):
            yield f"{unit} {number}", dict(zip(names, [*row, *[""] * len(names)], strict=False))
