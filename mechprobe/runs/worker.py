"""The loop that computes tasks. One process, several local processes and a cluster all run it."""

import os
import pickle
import platform
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import Timeout

from mechprobe.errors import MechprobeError
from mechprobe.progress import quiet
from mechprobe.runs.locks import hold_lock
from mechprobe.runs.store import TOKEN_COUNT, Store
from mechprobe.runs.tasks import Task, group_batches, run_batch

REQUIRES_GPU = "MECHPROBE_REQUIRES_GPU"  # environment variables of a worker process
EXITS_WITH_PARENT = "MECHPROBE_EXITS_WITH_PARENT"
_IDLE_TIMEOUT_SECONDS = 600  # frees the nodes of a command that was killed and could not cancel its jobs


@dataclass(frozen=True)
class Worker:
    store: Store
    get_model: Callable[[str], Any]  # by role; called only if a task is missing

    def complete_tasks(self, tasks: Sequence[Task], on_done: Callable[[Task], None]) -> None:
        """Compute every task that no other worker holds. Then wait for the rest, and redo any whose worker died."""
        for timeout in (0, -1):
            for batch in group_batches((task for task in tasks if task not in self.store), self.get_model):
                self.get_model(batch[0].role)  # before the lock, since loading is slow
                lock_path = self.store.get_path(batch[0]).with_suffix(".lock")
                with suppress(Timeout), hold_lock(lock_path, timeout):
                    if missing := [task for task in batch if task not in self.store]:
                        self._compute_batch(missing, self.get_model(batch[0].role))
                    for task in batch:
                        on_done(task)
                    lock_path.unlink(missing_ok=True)

    def _compute_batch(self, batch: list[Task], model: Any) -> None:
        initial_count = model.engine.token_count
        with quiet():  # the run has its own progress bar
            results = run_batch(batch, model)
        token_count = np.array([(model.engine.token_count - initial_count) / len(batch)])
        for task, arrays in zip(batch, results, strict=True):
            self.store.save_result(task, arrays | {TOKEN_COUNT: token_count})


def serve_queue(path: str) -> None:
    """Compute each stage that the command writes to the file `path`, until it deletes the file."""
    if os.environ.get(EXITS_WITH_PARENT):
        threading.Thread(target=_exit_with_parent, daemon=True).start()
    if os.environ.get(REQUIRES_GPU) and not torch.accelerator.is_available():
        raise MechprobeError(
            f"The worker on {platform.node()} was allocated a GPU, and torch finds none. Check that torch is a build "
            "for that GPU and its driver. To compute on CPUs, set gpus = 0 under [slurm]."
        )
    worker, stage_number, idle_since = None, None, time.monotonic()
    while time.monotonic() - idle_since < _IDLE_TIMEOUT_SECONDS:
        try:
            queue = Path(path).open("rb")  # noqa: SIM115
        except FileNotFoundError:
            return
        with queue:
            if (number := pickle.load(queue)) != stage_number:
                new_worker, tasks = pickle.load(queue)
                worker = worker or new_worker  # the first one holds the loaded model
                worker.complete_tasks(tasks, lambda task: None)
                stage_number, idle_since = number, time.monotonic()
        time.sleep(0.1)


def _exit_with_parent() -> None:
    """The command holds the other end of standard input, which closes however the command ends."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
