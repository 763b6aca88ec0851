"""Runs a stage's tasks and returns their results. Stored results are not computed again."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mechprobe.errors import MechprobeError
from mechprobe.runs.store import TOKEN_COUNT, Store
from mechprobe.runs.tasks import Arrays, Task


@dataclass
class Scheduler:
    """Args:
    store: Holds the results.
    complete_tasks: Computes missing tasks into `store`, and calls its second argument after each.
    import_result: Returns a task's result from another run, or None.
    progress_bar: A tqdm bar that counts estimated tokens.
    stage_tokens: The estimated tokens of each stage.
    """

    store: Store
    complete_tasks: Callable[[Sequence[Task], Callable[[Task], None]], None]
    import_result: Callable[[Task], Arrays | None]
    progress_bar: Any
    stage_tokens: Mapping[str, int]
    token_counts: dict[str, float] = field(default_factory=dict)  # by file name
    computed_tokens: float = 0
    computing_seconds: float = 0
    imported_count: int = 0

    def run_tasks(self, tasks: Sequence[Task]) -> list[Arrays]:
        """Return the results in the order of `tasks`. Each model's tasks run together, so that it loads once."""
        distinct = {self.store.get_path(task).name: task for task in tasks}
        missing = [task for task in distinct.values() if task not in self.store and not self._import_task(task)]
        if distinct:
            task_tokens = self.stage_tokens.get(tasks[0].stage, 0) // len(distinct)
            self.progress_bar.total -= task_tokens * (len(distinct) - len(missing))
            self.progress_bar.set_description_str(tasks[0].stage, refresh=False)
        if missing:
            start = time.monotonic()
            missing.sort(key=lambda task: task.role)
            self.complete_tasks(missing, lambda task: self._advance_bar(task_tokens))
            self.computing_seconds += time.monotonic() - start
        results = {name: self._load_result(task) for name, task in distinct.items()}
        self.token_counts |= {name: result[TOKEN_COUNT].item() for name, result in results.items()}
        self.computed_tokens += sum(self.token_counts[self.store.get_path(task).name] for task in missing)
        return [results[self.store.get_path(task).name] for task in tasks]

    def call_function(self, task: Task, function: Callable[..., Any] | None, description: str) -> Arrays:
        """Return the result of a task that runs a user's `function` in this process.

        No key shows whether a function has changed, so it is always called. Without it, the stored result is used.
        """
        if function is not None:
            self.store.save_result(task, task.computation.function(function, **task.inputs))
        if (result := self.store.load_result(task)) is None:
            raise MechprobeError(f"{description} is a Python function. Pass it to mp.Study.load to extend this run.")
        return result

    def call_once(self, task: Task, argument: Any) -> Arrays:
        """Return the result of a task that takes `argument` in place of a model. Several threads may call this."""
        if task not in self.store and not self._import_task(task):
            self.store.save_result(task, task.computation.function(argument, **task.inputs))
        return self._load_result(task)

    def _advance_bar(self, token_count: int) -> None:
        """A stage can run more than once, and tqdm shows 0% when its count exceeds its total."""
        self.progress_bar.update(min(token_count, self.progress_bar.total - self.progress_bar.n))

    def _import_task(self, task: Task) -> bool:
        if (result := self.import_result(task)) is not None:
            self.store.save_result(task, result)
            self.imported_count += 1
        return result is not None

    def _load_result(self, task: Task) -> Arrays:
        if (result := self.store.load_result(task)) is None:
            raise MechprobeError(f"{self.store.get_path(task)} was deleted or damaged. Repeat the command.")
        return result
