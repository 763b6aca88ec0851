"""The run directory: its manifest, its published files, and who may write to it."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import Timeout

from mechprobe.atomic import write_atomically
from mechprobe.errors import MechprobeError
from mechprobe.runs import journal
from mechprobe.runs.locks import hold_lock
from mechprobe.runs.manifest import FORMAT_VERSION, Manifest

MANIFEST = "manifest.json"
MEASUREMENTS = "measurements.safetensors"
REPORT = "report.html"
VECTOR = "alignment.safetensors"
TASKS = "tasks"
_LOCK = ".lock"


def get_table_filename(name: str) -> str:
    return f"tables/{name}.csv"


def find_manifest(directory: Path) -> dict[str, Any] | None:
    """Return the JSON of the manifest, in any format, or that of its copy among the tasks if it is damaged."""
    journal.apply_pending_changes(directory)
    for path in [directory / MANIFEST, *directory.glob(f"*/{MANIFEST}")]:
        if path.parent != directory and not any(path.parent.glob("*-*.safetensors")):
            continue  # another run, inside this directory
        try:
            content = json.loads(path.read_bytes())
            version, _ = int(content["format_version"]), content["versions"]["mechprobe"]
            if version == FORMAT_VERSION:
                Manifest.model_validate(content)
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            continue
        if version > FORMAT_VERSION:
            raise MechprobeError(
                f"{directory} has format version {version}, and this mechprobe reads up to version {FORMAT_VERSION}. "
                "Upgrade mechprobe."
            )
        return dict(content)
    if (directory / MANIFEST).exists() and (directory / TASKS).is_dir():
        raise MechprobeError(
            f"{directory / MANIFEST} is damaged. Move {directory / TASKS} into a new, empty directory, and repeat the "
            "`mechprobe run` command with that as --out. It reuses every task that matches."
        )
    return None


def read_manifest(directory: Path) -> dict[str, Any]:
    if (content := find_manifest(directory)) is not None:
        return content
    nearby = [*directory.parent.glob(MANIFEST), *sorted(directory.glob(f"*/{MANIFEST}"))]
    others = " or ".join(str(path.parent) for path in nearby[:5] if path != directory / MANIFEST)
    hint = f" Did you mean {others}?" if others else ""
    raise MechprobeError(f"{directory} is not a run directory: it has no readable {MANIFEST} of mechprobe's.{hint}")


def require_no_foreign_files(directory: Path) -> None:
    """Raise unless a new run may be created at `directory`."""
    names = {path.name for path in directory.iterdir() if not path.name.startswith(".")} if directory.is_dir() else ()
    if directory.is_file() or set(names) - {TASKS, "Thumbs.db", "desktop.ini"}:
        raise MechprobeError(f"{directory} holds other files and is not a run directory. Choose a new or empty one.")


def write_manifest(directory: Path, manifest: Manifest) -> None:
    for name, content in _serialize_manifest(manifest).items():
        write_atomically(directory / name, content)


def publish_files(directory: Path, manifest: Manifest, files: Mapping[str, bytes]) -> None:
    """Replace the published files and the manifest as a whole. A user's own file in `tables/` is never replaced."""
    previous = {get_table_filename(name) for name in read_manifest(directory)["tables"]}
    for name in map(get_table_filename, manifest.tables):
        if name not in previous and (directory / name).exists():
            raise MechprobeError(
                f"{directory / name} is not a table of this run, which now needs that name. Rename the file and repeat "
                "the command; nothing is computed again."
            )
    journal.replace_files(directory, {**files, **_serialize_manifest(manifest)}, previous - set(files))
    for leftover in [*directory.rglob(".*.partial"), *(directory / TASKS).glob("*.lock")]:
        leftover.unlink(missing_ok=True)


def read_intact_file(path: Path, checksum: int | None) -> bytes | None:
    """Return the content of `path`, or None if it is missing or its CRC-32 is not `checksum`."""
    with suppress(OSError):
        content = path.read_bytes()
        return content if checksum in (None, zlib.crc32(content)) else None
    return None


def _serialize_manifest(manifest: Manifest) -> dict[str, bytes]:
    return dict.fromkeys([MANIFEST, f"{TASKS}/{MANIFEST}"], manifest.model_dump_json(indent=1).encode())


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Make this process the only writer. A directory that never became a run is removed again."""
    is_new = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with ExitStack() as stack:
            try:
                stack.enter_context(hold_lock(directory / _LOCK, timeout=0))
            except Timeout:
                is_new = False
                raise MechprobeError(f"Another mechprobe is writing to {directory}. Wait for it to finish.") from None
            yield
    finally:
        if is_new and not (directory / MANIFEST).exists():
            with suppress(OSError):
                (directory / _LOCK).unlink(missing_ok=True)
                directory.rmdir()
