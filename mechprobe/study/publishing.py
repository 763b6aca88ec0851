"""A run's published files: its measurements, and the tables, vector and report that follow from them."""

import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from mechprobe.errors import MechprobeError
from mechprobe.runs import directory
from mechprobe.runs.csv_tables import get_text_columns, parse_table, serialize_table
from mechprobe.runs.manifest import Manifest, TableRecord
from mechprobe.study.analysis.tables import build_tables
from mechprobe.study.config.settings import Settings
from mechprobe.study.labels import ALL, EXPLANATION_PREFIX
from mechprobe.study.measurements import Measurements
from mechprobe.study.report.page import render_report
from mechprobe.study.report.summary import ReportInput


def load_measurements(path: Path, manifest: Manifest) -> Measurements:
    if not manifest.finished:
        raise MechprobeError(f"{path} is not finished. Repeat the `mechprobe run` command that began it.")
    if (content := directory.read_intact_file(path / directory.MEASUREMENTS, manifest.measurements)) is None:
        raise MechprobeError(
            f"{path / directory.MEASUREMENTS} is missing or damaged. Repeat the `mechprobe run` command, which writes "
            "it again from the stored tasks."
        )
    return Measurements.deserialize(content)


def publish_results(path: Path, manifest: Manifest, measurements: Measurements) -> None:
    """Replace all of them together. The caller holds the directory's lock."""
    files = {
        directory.MEASUREMENTS: measurements.serialize(),
        directory.VECTOR: next(iter(measurements.directions.values())),
    }
    records, tables = {}, {}
    for name, table in build_tables(Measurements.deserialize(files[directory.MEASUREMENTS])).items():
        files[directory.get_table_filename(name)] = content = serialize_table(table)
        records[name] = TableRecord(checksum=zlib.crc32(content), text_columns=get_text_columns(table))
        tables[name] = parse_table(content, records[name].text_columns)
    checksums = {
        key: zlib.crc32(files[name])
        for key, name in (("measurements", directory.MEASUREMENTS), ("vector", directory.VECTOR))
    }
    manifest = manifest.model_copy(update={"finished": True, "tables": records, **checksums})
    files[directory.REPORT] = render_report(
        [ReportInput(path, manifest, Settings.model_validate(manifest.study), tables)]
    ).encode()
    directory.publish_files(path, manifest, files)


def replace_explanation(measurements: Measurements, explanation: dict[str, pd.DataFrame]) -> Measurements:
    """`explanation` has the tables of `explain`, by their names in a run."""
    tables = {name: table for name, table in measurements.tables.items() if not name.startswith(EXPLANATION_PREFIX)}
    return replace(
        measurements, tables=tables | {EXPLANATION_PREFIX + name: table for name, table in explanation.items()}
    )


def keep_explanation(path: Path, measurements: Measurements) -> Measurements:
    """Carry over the published explanation, if the projections that it explains are unchanged."""
    try:
        previous = load_measurements(path, Manifest.model_validate(directory.read_manifest(path)))
    except MechprobeError:
        return measurements
    old, new = (own.dataset.projection[own.dataset.source != ALL].to_numpy() for own in (previous, measurements))
    if not np.array_equal(old, new, equal_nan=True):
        return measurements
    explanation = {
        name.removeprefix(EXPLANATION_PREFIX): table
        for name, table in previous.tables.items()
        if name.startswith(EXPLANATION_PREFIX)
    }
    return replace_explanation(measurements, explanation)
