"""Tables as CSV files that are safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterator, Mapping

import pandas as pd

_FORMULA = re.compile(r"^(?=\s*[=+\-@]|['\t\r\n])")  # gets an apostrophe in front, as does an apostrophe itself


def get_text_columns(table: pd.DataFrame) -> list[str]:
    return [name for name in table if pd.api.types.infer_dtype(table[name]) == "string"]


def serialize_table(table: pd.DataFrame) -> bytes:
    """Text cannot run as a spreadsheet formula, and `parse_table` returns it exactly."""
    escaped = {
        name: table[name].map({cell: _FORMULA.sub("'", cell) for cell in table[name].dropna().unique()})
        for name in get_text_columns(table)
    }
    return table.assign(**escaped).to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").encode()


def unescape_formula(cell: str) -> str:
    """Remove an apostrophe that `serialize_table` would have added."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


def parse_table(content: bytes, text_columns: Collection[str]) -> pd.DataFrame:
    columns = pd.read_csv(io.BytesIO(content), nrows=0).columns
    text = [name for name in columns if name in text_columns]
    missing = {name: [""] for name in columns if name not in text}
    table = pd.read_csv(io.BytesIO(content), dtype=dict.fromkeys(text, str), keep_default_na=False, na_values=missing)
    return table.assign(**{name: table[name].str.removeprefix("'") for name in text})


class LazyTables(Mapping[str, pd.DataFrame]):
    """Tables by name. Each is loaded when it is requested."""

    def __init__(self, get_names: Callable[[], Collection[str]], load_table: Callable[[str], pd.DataFrame]) -> None:
        self._get_names, self._load_table = get_names, load_table

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._get_names()))

    def __len__(self) -> int:
        return len(self._get_names())

    def __repr__(self) -> str:
        return f"Tables({', '.join(self)})"

    def __contains__(self, name: object) -> bool:
        return name in self._get_names()

    def __getitem__(self, name: str) -> pd.DataFrame:
        if name not in self:
            raise KeyError(f"This run has no table {name!r}. It has: {', '.join(self)}.")
        return self._load_table(name)
