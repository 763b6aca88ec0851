"""File locks that end with their process, however it ends."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from mechprobe.errors import MechprobeError


@contextmanager
def hold_lock(path: Path, timeout: float) -> Iterator[None]:
    """Raises `filelock.Timeout` after `timeout` seconds; -1 waits without limit."""
    try:
        # The fallback is a marker file, which outlives a killed process.
        lock = FileLock(path, fallback_to_soft=False).acquire(timeout=timeout)
    except OSError as error:
        if error.errno != errno.ENOSYS:
            raise
        raise MechprobeError(
            f"The file system of {path.parent} does not support flock. Choose an output directory on one that does; "
            "Lustre needs the mount option `flock`."
        ) from None
    with lock:
        yield
