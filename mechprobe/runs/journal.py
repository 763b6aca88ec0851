"""Replacing several files of a directory at once. After any interruption, a reader gets all the old or all the new."""

import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from mechprobe.atomic import write_atomically

_STAGING, _COMMITTED = ".staging", ".ready"
_TOMBSTONE = ".gone"  # the suffix of an empty file that stands for a deletion


def replace_files(directory: Path, files: Mapping[str, bytes], obsolete: Iterable[str]) -> None:
    """Stage every file, commit with one rename, and then apply the change."""
    apply_pending_changes(directory)
    staging = directory / _STAGING
    shutil.rmtree(staging, ignore_errors=True)
    try:
        for name, content in ({name + _TOMBSTONE: b"" for name in obsolete} | dict(files)).items():
            write_atomically(staging / name, content)
        staging.rename(directory / _COMMITTED)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        apply_pending_changes(directory)


def apply_pending_changes(directory: Path) -> None:
    """Finish a change that was committed. Every reader calls this first, and several may at once."""
    committed = directory / _COMMITTED
    if not committed.is_dir():
        return
    for staged in [path for path in committed.rglob("*") if path.is_file()]:
        target = directory / staged.relative_to(committed)
        if staged.suffix == _TOMBSTONE:
            target.with_suffix("").unlink(missing_ok=True)
        else:
            target.parent.mkdir(exist_ok=True)
            with suppress(FileNotFoundError):
                staged.replace(target)
    shutil.rmtree(committed, ignore_errors=True)
