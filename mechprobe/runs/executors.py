"""Workers in other processes: one for each local GPU, or a Slurm job array."""

import os
import pickle
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol

import cloudpickle
import torch

from mechprobe.atomic import write_atomically
from mechprobe.errors import MechprobeError
from mechprobe.runs.tasks import Task
from mechprobe.runs.worker import EXITS_WITH_PARENT, REQUIRES_GPU, Worker

_MAX_FAILED_STARTS = 3
# The command's own search path comes last: a user's readout class is importable, and cannot shadow a library.
_BOOTSTRAP = "import sys; sys.path += sys.argv[2:]; import mechprobe.runs.worker as w; w.serve_queue(sys.argv[1])"


class Executor(Protocol):
    poll_seconds: float

    def start_workers(self, command: list[str], log_directory: Path) -> None: ...

    def has_workers(self) -> bool: ...

    def stop_workers(self) -> None: ...


class LocalExecutor:
    poll_seconds = 0.2

    def __init__(self, worker_count: int, *, uses_gpus: bool) -> None:
        self.worker_count = worker_count
        self.gpu_count = torch.cuda.device_count() if uses_gpus else 0
        self.processes: list[subprocess.Popen[bytes]] = []

    def start_workers(self, command: list[str], log_directory: Path) -> None:
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[: self.gpu_count]
        gpus = gpus if all(gpus) else [str(index) for index in range(self.gpu_count)]
        thread_count = max(1, torch.get_num_threads() // self.worker_count)
        for index in range(self.worker_count):
            environment = os.environ | {"OMP_NUM_THREADS": str(thread_count), EXITS_WITH_PARENT: "1"}
            if gpus:
                environment |= {"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)], REQUIRES_GPU: "1"}
            with (log_directory / f"worker-{index}.err").open("ab") as log:
                process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log)
            self.processes.append(process)

    def has_workers(self) -> bool:
        return any(process.poll() is None for process in self.processes)

    def stop_workers(self) -> None:
        for process in self.processes:
            process.kill()
            process.communicate()
        self.processes.clear()


class SlurmExecutor:
    """Polls `squeue`, not `sacct`, which clusters without accounting lack."""

    poll_seconds = 5.0

    def __init__(self, options: Mapping[str, Any], *, uses_gpus: bool) -> None:
        """`options` maps long options of `sbatch` to their values; True stands for an option without a value."""
        if not all(map(shutil.which, ("sbatch", "squeue", "scancel"))):
            raise MechprobeError("Slurm's commands are not on the PATH. Run this on a login node of the cluster.")
        self.options = options
        self.variables = ["HF_HUB_OFFLINE=1", *([f"{REQUIRES_GPU}=1"] if uses_gpus else [])]
        self.job_id = ""
        self.cluster_options: list[str] = []

    def start_workers(self, command: list[str], log_directory: Path) -> None:
        if not str(log_directory).isprintable() or {"%", "\\"} & set(str(log_directory)):  # sbatch expands these
            raise MechprobeError(f"Slurm cannot use the path {str(log_directory)!r}. Choose one without % or \\.")
        script = f"exec {shlex.join(['env', *self.variables, *command])}"  # so that scancel's SIGTERM reaches Python
        options = {**self.options, "output": log_directory / "%A_%a.err", "parsable": True, "wrap": script}
        arguments = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
        result = _run_slurm_command("sbatch", *arguments)
        if result.returncode:
            raise MechprobeError(f"sbatch refused the jobs. Check [slurm] in the study file. {result.stderr.strip()}")
        self.job_id, _, cluster = result.stdout.strip().rpartition("\n")[2].partition(";")
        self.cluster_options = [f"--clusters={cluster}"] if cluster else []

    def has_workers(self) -> bool:
        if not self.job_id:
            return False
        result = _run_slurm_command("squeue", *self.cluster_options, "--noheader", "--format=%F", "--jobs", self.job_id)
        # A controller that does not answer says nothing about the jobs; one that has forgotten them does.
        return self.job_id in result.stdout.split() or (result.returncode != 0 and "Invalid job" not in result.stderr)

    def stop_workers(self) -> None:
        if self.job_id:
            _run_slurm_command("scancel", *self.cluster_options, self.job_id)
        self.job_id = ""


def _run_slurm_command(*arguments: str) -> subprocess.CompletedProcess[str]:
    """Variables such as SQUEUE_PARTITION act as filters, which would hide the jobs."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    return subprocess.run(arguments, capture_output=True, text=True, env=environment)


class Supervisor:
    """Hands each stage to an executor's workers, and starts them again if they exit with tasks left.

    Tasks travel as a pickle, since they may hold a user's readout. It lies among the logs, outside the run directory.
    """

    def __init__(self, executor: Executor, worker: Worker, log_directory: Path) -> None:
        self.executor, self.worker, self.log_directory = executor, worker, log_directory
        self.queue_path = log_directory / f"queue-{uuid.uuid4().hex}.pickle"
        self.stage_number = self.failed_start_count = 0

    def complete_tasks(self, tasks: Sequence[Task], on_done: Callable[[Task], None]) -> None:
        self.stage_number += 1
        write_atomically(self.queue_path, pickle.dumps(self.stage_number) + cloudpickle.dumps((self.worker, tasks)))
        while tasks:
            has_workers = self.executor.has_workers()  # asked first, so that a worker's last task is seen below
            missing = [task for task in tasks if task not in self.worker.store]
            for task in set(tasks) - set(missing):
                self.failed_start_count = 0
                on_done(task)
            if tasks := missing:
                if not has_workers:
                    self._start_workers()
                time.sleep(self.executor.poll_seconds)

    def _start_workers(self) -> None:
        if self.failed_start_count == _MAX_FAILED_STARTS:
            logs = sorted(self.log_directory.glob("*.err"), key=lambda path: path.stat().st_mtime)
            last_line = logs[-1].read_text(errors="replace").strip().rpartition("\n")[2] if logs else ""
            raise MechprobeError(
                f"The workers exited {_MAX_FAILED_STARTS} times without a result; see {self.log_directory}. {last_line}"
            )
        self.failed_start_count += 1
        search_path = [str(Path(entry).resolve()) for entry in sys.path]
        command = [sys.executable, "-P", "-c", _BOOTSTRAP, str(self.queue_path), *search_path]
        self.executor.start_workers(command, self.log_directory)


@contextmanager
def supervise_workers(executor: Executor, worker: Worker, log_directory: Path) -> Iterator[Supervisor]:
    """Stop the workers when the block ends, also on a signal that would otherwise end Python without unwinding."""
    supervisor = Supervisor(executor, worker, log_directory)
    with ExitStack() as cleanup:
        cleanup.callback(supervisor.queue_path.unlink, missing_ok=True)
        cleanup.callback(executor.stop_workers)
        for number in [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]:
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda number, frame: sys.exit(128 + number))
                cleanup.callback(signal.signal, number, signal.SIG_DFL)
        yield supervisor
