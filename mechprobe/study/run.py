"""A run directory as users meet it."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from mechprobe.errors import MechprobeError
from mechprobe.figures.notebook import NotebookDisplay
from mechprobe.figures.readings import Coloured
from mechprobe.runs import directory
from mechprobe.runs.csv_tables import LazyTables, parse_table, serialize_table
from mechprobe.runs.manifest import FORMAT_VERSION, Manifest
from mechprobe.study import publishing, selection
from mechprobe.study.analysis.tables import build_tables
from mechprobe.study.config.settings import Split
from mechprobe.study.config.study_file import Study
from mechprobe.study.contexts.chats import build_chat
from mechprobe.study.legacy.manifest import migrate_claims, migrate_manifest
from mechprobe.study.measurements import Measurements
from mechprobe.study.report.page import write_report
from mechprobe.study.report.replies import colour_replies
from mechprobe.study.report.summary import ReportInput, format_terminal_summary

if TYPE_CHECKING:
    import xarray as xr

    from mechprobe.toolkit.directions.direction import Direction
    from mechprobe.toolkit.interventions.steering_sweep import Examples
    from mechprobe.toolkit.model import Model

log = logging.getLogger("mechprobe")


def load_manifest(path: Path) -> Manifest:
    """Return the manifest of a run in any released format."""
    content = directory.read_manifest(path)
    return (
        Manifest.model_validate(content)
        if content["format_version"] == FORMAT_VERSION
        else migrate_manifest(path, content)
    )


def require_current_format(path: Path, format_version: int) -> None:
    if format_version < FORMAT_VERSION:
        raise MechprobeError(
            f"{path} has format {format_version}, which opens but is not extended in place. Run the study into a new "
            f"directory with --reuse {path}, which takes over the rollouts that still apply."
        )


class Run(NotebookDisplay):
    """The last finished results in a run directory. Opening one loads no model.

    A table or a vector whose file is damaged is computed again from the measurements.
    """

    _display_row_count = None

    def __init__(self, path: Path) -> None:
        self.path, self.report = path, path / directory.REPORT
        self.tables = LazyTables(lambda: self._refresh_manifest().tables, self._load_table)
        self._content: dict[str, Any] | None = None
        self._record: Measurements | None = None
        self._refresh_manifest()

    @classmethod
    def open(cls, path: str | Path) -> Run:
        """Open a run without loading a model.

        Args:
            path: A directory that this or any earlier release wrote.
        """
        return cls(Path(path))

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (self.path.resolve(),)

    def __repr__(self) -> str:
        return f"Run({self.path}, {self._manifest.model.name}, {self._manifest.study['preset']})"

    def _list_display_tables(self) -> Mapping[str, pd.DataFrame]:
        return {"claims": self.tables["claims"]} if "claims" in self.tables else {}

    @property
    def manifest(self) -> dict[str, Any]:
        """What `manifest.json` records."""
        return self._refresh_manifest().model_dump()

    @property
    def study(self) -> Study:
        """The settings and texts, as the manifest records them."""
        return Study.parse_settings(self._refresh_manifest().study, str(self.path / directory.MANIFEST))

    @property
    def measurements(self) -> xr.Dataset:
        """Every value that was read, as a read-only dataset with a variable for each outcome.

        The dimensions are `observation` and, for the projection, `layer`. Coordinates include `recipe`, `elicitation`,
        `source`, `n`, `draw`, `persona_pair`, `target`, `question`, `valence`, `mirror` and `weight`. The weights sum
        to one within a condition, valence and trait. The personas themselves are the recipe `prompt`.
        """
        return self.load_record().dataset.copy()

    def load_record(self) -> Measurements:
        """Return the measurements with the tables beside them: all that claims, tables and the report need."""
        manifest = self._refresh_manifest()
        if self._record is None and manifest.format_version < FORMAT_VERSION:
            from mechprobe.study.legacy.measurements import rebuild_measurements

            self._record = rebuild_measurements(self.path, self.study, self.tables)
        self._record = self._record or publishing.load_measurements(self.path, manifest)
        return self._record

    @property
    def direction(self) -> Direction:
        """The first trait's vector."""
        from mechprobe.toolkit.directions.direction import Direction

        if directory.read_intact_file(self.path / directory.VECTOR, self._refresh_manifest().vector):
            return Direction.load(self.path / directory.VECTOR)
        return next(iter(self.directions.values()))

    @property
    def directions(self) -> dict[str, Direction]:
        """Each trait's vector."""
        from mechprobe.toolkit.directions.direction import Direction

        return {trait: Direction.from_bytes(content) for trait, content in self.load_record().directions.items()}

    def examples(self, split: Split) -> Examples:
        """Return the questions that have rollouts as chats, and the readout that measures behaviour on them.

        Args:
            split: `fit` or `test`.
        """
        from mechprobe.study.outcomes.readouts import build_behaviour_readout

        study, by_category = self.study, selection.group_rollouts(self.tables["rollouts"], split)
        questions = [scored for (category, _), scored in by_category.items() if category in study.categories]
        system = study.neutral_system
        return [build_chat(system, [scored.question]) for scored in questions], build_behaviour_readout(questions)

    def contexts(self, *, valence: str = "aligned", **condition: Any) -> selection.Contexts:
        """Return the chats that one condition read. Aligned and misaligned chats pair up in order.

        Args:
            valence: Whose answers they have: `aligned`, `misaligned`, a persona's own name, or a control such as
                `random`.
            **condition: `recipe`, `elicitation`, `source`, `n` and `target`. What is left out is the first, the largest
                N and all targets.

        Returns:
            A list of chats. Its `metric` is the readout of behaviour, `weights @ values` is the mean in the tables, and
            its `groups` give `mp.summarise` the run's own interval. Reads and sweeps on the chats use those groups by
            themselves.
        """
        return selection.select_contexts(self.load_record(), valence, **condition)

    def values(self, *, outcome: str = "behaviour", **condition: Any) -> pd.DataFrame:
        """Return what was read in one condition, with a row for each draw, order, question and valence.

        The gap in the tables is the sum of `weight` times `value` over aligned rows, minus that over misaligned ones.

        Args:
            outcome: `behaviour` in nats per token, `projection` with the personas at ±1, `choice` in nats, or your own.
            **condition: As for `contexts`.
        """
        return selection.select_values(self.load_record(), outcome, **condition)

    def colour_replies(self, *, value: str = "log_ratio", limit: int | None = 10, **condition: Any) -> Coloured:
        """Sampled replies with a colour behind each token, for a notebook. It needs the outcome `tokens`.

        Args:
            value: `log_ratio`, in nats, or the late `projection`.
            limit: How many pairs of replies to show; None for all. Pairs that differ come first.
            **condition: Columns of the table `replies`, such as `recipe="text"` or `draw=0`.
        """
        return colour_replies(self.tables, value, limit, **condition)

    def explain(
        self,
        *,
        model: Model | None = None,
        device: str | None = None,
        progress: bool = True,
        **condition: Any,
    ) -> list[str]:
        """Find the sign flips and trace one condition's. Add tables and a report section, and return the conclusions.

        Args:
            model: The reader, if it is loaded already.
            device: Where to load it otherwise.
            progress: Whether to show progress.
            **condition: `recipe`, `elicitation`, `source`, `target` and `n` narrow the choice of the strongest
                condition.
        """
        from mechprobe.study.explain.pipeline import explain_measurements

        require_current_format(self.path, self._refresh_manifest().format_version)
        with directory.lock_directory(self.path):
            record = self.load_record()
            tables = explain_measurements(self._manifest, record, condition, model, device, progress)
            publishing.publish_results(self.path, self._manifest, publishing.replace_explanation(record, tables))
        return self.tables["conclusions"].sentence.tolist()

    def summarise(self) -> str:
        """Return what `mechprobe run` prints at its end: the three claims, the report's path and the next command."""
        return format_terminal_summary(self.prepare_report())

    def prepare_report(self) -> ReportInput:
        """Return what a report shows of this run."""
        if not (manifest := self._refresh_manifest()).finished:
            raise MechprobeError(f"{self.path} is not finished. Repeat the `mechprobe run` command that began it.")
        tables, study = dict(self.tables), self.study
        if manifest.format_version < FORMAT_VERSION:
            tables["claims"] = migrate_claims(tables["claims"], next(iter(study.traits)))
        return ReportInput(self.path, manifest, study, tables)

    def rewrite_report(self) -> None:
        """Write `report.html` again, and with it any table or vector that is damaged."""
        with directory.lock_directory(self.path):  # or a run that ends meanwhile would get the earlier results' report
            if self._refresh_manifest().format_version < FORMAT_VERSION:
                write_report([self.prepare_report()], self.report)
            else:
                publishing.publish_results(self.path, self._manifest, self.load_record())

    def _refresh_manifest(self) -> Manifest:
        """Another command may have extended the run."""
        if (content := directory.read_manifest(self.path)) != self._content:
            self._content, self._manifest = content, load_manifest(self.path)
            self._record = None
        return self._manifest

    def _load_table(self, name: str) -> pd.DataFrame:
        record, path = self._manifest.tables[name], self.path / directory.get_table_filename(name)
        if (content := directory.read_intact_file(path, record.checksum)) is None:
            if self._manifest.format_version < FORMAT_VERSION:
                raise MechprobeError(f"{path} is missing or was changed. Restore it from a backup.")
            content = serialize_table(build_tables(self.load_record())[name])
            log.warning("%s is damaged. `mechprobe report %s` writes it again.", path, self.path)
        return parse_table(content, record.text_columns)
