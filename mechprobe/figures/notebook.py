"""How a result shows itself in a notebook."""

from collections.abc import Mapping
from html import escape

import pandas as pd


class NotebookDisplay:
    """Shows the result's repr, and some rows of each table that `_list_display_tables` returns."""

    _display_row_count: int | None = 8

    def _list_display_tables(self) -> Mapping[str, pd.DataFrame]:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        options = {"index": False, "max_rows": self._display_row_count, "float_format": "{:.4g}".format, "na_rep": ""}
        tables = (
            f"<p><b>{escape(name)}</b></p>{table.to_html(**options)}"
            for name, table in self._list_display_tables().items()
        )
        return f"<p><code>{escape(repr(self))}</code></p>{''.join(tables)}"
