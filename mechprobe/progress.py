"""A progress bar for any call that turns out to be slow. Tasks nest, and an inner one fills a step of the outer."""

import os
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

DELAY_SECONDS = 2.0
BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left"

_current: ContextVar["Task | None"] = ContextVar("task", default=None)
_silenced = ContextVar("silenced", default=False)


@contextmanager
def quiet() -> Iterator[None]:
    """Show no progress bar inside the `with` block.

    Any call that takes over two seconds otherwise shows one. The environment variable `MECHPROBE_QUIET=1` hides them
    all.
    """
    token = _silenced.set(True)
    try:
        yield
    finally:
        _silenced.reset(token)


def is_quiet() -> bool:
    return _silenced.get() or bool(os.environ.get("MECHPROBE_QUIET"))


def create_bar(**options: Any) -> Any:
    """A widget in a notebook that has them, and otherwise a line of text."""
    with warnings.catch_warnings(action="ignore"):  # that widgets are missing
        from tqdm.auto import tqdm
    is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(bar_format=BAR_FORMAT, mininterval=0.5 if is_watched else 30, leave=False, **options)


class Task:
    def __init__(self, name: str, total: float) -> None:
        self.name = name
        self.total = total or 1
        self.done = 0.0
        self.current_step = 0.0
        self._outer = _current.get()
        self._start = time.monotonic()
        self._bar: Any = None

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)
        if self._bar is not None:
            self._bar.close()

    def step(self, size: float = 1) -> None:
        """The last step is over, and one of this size begins."""
        self.done = self.done + self.current_step
        self.current_step = size
        self._reach(0)

    def _reach(self, share_of_step: float) -> None:
        share = min(1.0, (self.done + share_of_step * self.current_step) / self.total)
        if self._outer:
            self._outer._reach(share)
        elif self._bar is not None:
            self._bar.update(max(0, share - self._bar.n))
        elif share > 0 and time.monotonic() - self._start > DELAY_SECONDS and not is_quiet():
            self._bar = create_bar(desc=self.name, total=1, smoothing=0, miniters=0)
            if not self._bar.disable:  # as with TQDM_DISABLE, where the bar has no clock
                self._bar.start_t -= time.monotonic() - self._start  # so that time left follows from the whole call
            self._bar.n = share
            self._bar.refresh()
