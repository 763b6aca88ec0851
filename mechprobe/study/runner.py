"""`run_study`: check the request, collect the measurements, publish them, and add draws if a width was asked for."""

import platform
import sys
from bisect import bisect_right
from collections.abc import Callable
from contextlib import ExitStack, closing
from importlib.metadata import version
from math import ceil, inf
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from mechprobe import __version__
from mechprobe.errors import MechprobeError
from mechprobe.models.checkpoint import Checkpoint
from mechprobe.models.identity import tokenizer_digest
from mechprobe.progress import create_bar, is_quiet
from mechprobe.runs import directory
from mechprobe.runs.executors import Executor, LocalExecutor, SlurmExecutor, supervise_workers
from mechprobe.runs.manifest import FORMAT_VERSION, Manifest, ModelRecord
from mechprobe.runs.scheduler import Scheduler
from mechprobe.runs.store import Store, load_arrays
from mechprobe.runs.tasks import Arrays, Task, decode_json, define_computation, encode_json
from mechprobe.runs.worker import Worker
from mechprobe.study import resuming
from mechprobe.study.analysis.sizing import choose_draw_count
from mechprobe.study.collect.cost import Cost, describe_study, estimate_cost
from mechprobe.study.collect.judges.scoring import load_judge_functions
from mechprobe.study.collect.loader import ModelLoader
from mechprobe.study.collect.pipeline import collect_measurements
from mechprobe.study.collect.preflight import check_readable
from mechprobe.study.collect.roles import ModelRoles, compute_model_identity, describe_rendering
from mechprobe.study.collect.timing import STARTUP_SECONDS, Timing
from mechprobe.study.collect.vectors import read_provenance
from mechprobe.study.config.extensions import Extensions
from mechprobe.study.config.personas import READER, WRITER
from mechprobe.study.config.sizes import MAX_DRAWS, build_draw_sizes
from mechprobe.study.config.study_file import Study
from mechprobe.study.labels import MIN_DRAWS
from mechprobe.study.publishing import keep_explanation, publish_results
from mechprobe.study.run import Run, load_manifest, require_current_format
from mechprobe.text.chat import Renderer
from mechprobe.text.template import Template
from mechprobe.toolkit.model import Model

_PACKAGES = ("torch", "transformers", "transformer-lens", "numpy")


def run_study(
    study: Study,
    out: str | Path | None = None,
    *,
    model: Model | None = None,
    workers: int = 0,
    slurm: bool = False,
    within: float | None = None,
    minutes: float | None = None,
    reuse: str | Path | None = None,
    command: str | None = None,
    progress: bool = True,
) -> Run:
    """Run a study, or resume or extend the run that is in its directory.

    Args:
        study: From `Study.load`.
        out: The run directory; by default `runs/MODEL-PRESET-seedS`.
        model: A model that is loaded already, in place of the study's.
        workers: How many worker processes to start, one for each GPU.
        slurm: Compute in a Slurm job array.
        within: Add draws until each headline interval's half-width is at most this share of the personas' gap.
        minutes: Choose the number of draws that fits in this time. Beside `within`, it limits that number.
        reuse: A run with the same writer. Whatever this one has in common with it is not computed again.
        command: What the report quotes as the way to repeat the run.
        progress: Whether to show progress.
    """
    if sum((model is not None, workers > 0, slurm)) > 1:
        raise MechprobeError("Choose one of a loaded model, local workers and Slurm.")
    if not (within is None or 0 < within < 1) or not (minutes is None or 0 < minutes < inf):
        raise MechprobeError("within is a share between 0 and 1, such as 0.01, and minutes is a positive number.")
    if minutes and slurm:
        raise MechprobeError("minutes times this machine, not a cluster's nodes. Use within, or set the sizes.")
    executor: Executor | None = LocalExecutor(workers, uses_gpus=study.device != "cpu") if workers else None
    if slurm:
        executor = SlurmExecutor(
            study.slurm.build_sbatch_options(), uses_gpus=study.slurm.uses_gpus and study.device != "cpu"
        )
    if model is not None:
        study = study.replace(model=model.name, template=model.template | study.template)
    models = "-to-".join(dict.fromkeys(Path(name).name for name in (study.model, study.reader) if name))
    path = Path(out) if out else Path("runs") / f"{models}-{study.preset}-seed{study.seed}"
    runner = Runner(path, study, model, executor, Path(reuse) if reuse else None, command, progress)
    runner.prepare_manifest(study := runner.requested)  # whatever can be refused is, before the directory is touched
    with directory.lock_directory(path):
        max_draws = runner.fit_draws_to_time(minutes, workers) if minutes else MAX_DRAWS
        if minutes and not (within and study.sizes.draws <= max_draws):
            study = study.replace(sizes=build_draw_sizes(max_draws))
        history = [runner.complete_study(study)]
        while within:
            draws, reason = choose_draw_count(history, Run(path).study.sizes.draws, within, max_draws)
            runner.print_progress(f"{reason} Continuing to {draws} draws." if draws else reason)
            if draws is None:
                break
            history.append(runner.complete_study(study.replace(sizes=build_draw_sizes(draws))))
    return Run(path)


class Runner:
    """One command's work on one run directory."""

    def __init__(
        self,
        path: Path,
        study: Study,
        model: Model | None,
        executor: Executor | None,
        reuse: Path | None,
        command: str | None,
        progress: bool,
    ) -> None:
        self.path, self.model, self.executor, self.reuse, self.command = path, model, executor, reuse, command
        self.progress = progress
        self.source = model or Checkpoint.open(study.model, study.revision)
        if isinstance(self.source, Checkpoint):
            self.template = Template(self.source.tokenizer, study.template, may_think=False)
            self.window, digests = self.source.window, {"revision": self.source.revision}
        else:  # it may have been edited in memory, so its revision does not count
            self.template = self.source.answering(study.template).renderer.template
            self.window, digests = self.source.context_length, {"weights": self.source.identity(afresh=True).weights}
        self.record = ModelRecord(name=self.source.name, tokenizer=tokenizer_digest(self.template.tokenizer), **digests)
        self.identity = compute_model_identity(study, self.record.revision or self.record.weights, self.template)
        self.roles = ModelRoles(study)
        if model is not None and any(spec.adapter and not spec.model for spec in self.roles.specs.values()):
            raise MechprobeError("A persona's adapter goes on a model that is loaded by name. Leave out model=.")
        if study.reader and self.roles.build_records(self.identity)[READER].identity == self.identity:
            self.roles = ModelRoles(study := study.replace(reader=None))
        self.requested = study
        self.time_budget: dict[str, float] = {}
        self._loader: ModelLoader | None = None

    def print_progress(self, text: str) -> None:
        if self.progress:
            print(text, file=sys.stderr)

    def estimate_cost(self, study: Study) -> Cost:
        return estimate_cost(study, Renderer(self.template))

    def prepare_manifest(self, requested: Study) -> tuple[Manifest, Study]:
        """Return the manifest and the study that the run will have. Raise if `requested` does not fit the directory."""
        recorded = None
        if content := directory.find_manifest(self.path):
            require_current_format(self.path, content["format_version"])
            recorded = Manifest.model_validate(content)
        else:
            directory.require_no_foreign_files(self.path)
        study = resuming.extend_study(recorded, requested) if recorded else requested
        if (
            roles := ModelRoles(study)
        ).specs != self.roles.specs:  # it keeps a placebo or a judge of an earlier command
            self.roles = roles
        check_readable(study, [(Renderer(self.template), self.window), *self.roles.list_renderers()])
        rendering, model, identity = describe_rendering(study, self.template), self.record, self.identity
        if self.reuse:
            identity = self._get_reused_identity(self.reuse, rendering)
        if recorded:
            identity, model = recorded.identity, recorded.model.model_copy(update={"name": model.name})
        manifest = Manifest(
            identity=identity,
            model=self.record,
            others=self.roles.build_records(identity),
            template=rendering,
            versions={"python": platform.python_version(), "mechprobe": __version__}
            | {name: version(name) for name in _PACKAGES},
            study=study.model_dump(mode="json"),
            initial_sizes=resuming.list_sizes_in_use(study)
            | (recorded.initial_sizes if recorded and recorded.finished else {}),
            time_budget=self.time_budget or (recorded.time_budget if recorded else {}),
            tokens_per_second=recorded.tokens_per_second if recorded else None,
        )
        if recorded:
            asked = manifest.model_copy(
                update={"study": manifest.study | {"placebo": requested.model_dump()["placebo"]}}
            )
            resuming.require_same_run(self.path, recorded, asked)
            if self.model and not recorded.model.weights:  # nothing shows that it is the model of the stored tasks
                raise MechprobeError(f"{self.path} has not yet loaded its model. Resume it without model=.")
        return manifest.model_copy(update={"model": model}), study

    def _get_reused_identity(self, reuse: Path, rendering: dict[str, Any]) -> str:
        """A model in memory is known by its weights and one on disk by its revision. A run records both."""
        other = load_manifest(reuse)
        if (
            resuming.list_model_differences(other, self.record, rendering)
            or other.study["precision"] != self.requested.precision
        ):
            raise MechprobeError(f"{reuse} had another writer, so none of its writing can be reused.")
        return other.identity if self.record.weights and self.record.weights == other.model.weights else self.identity

    def fit_draws_to_time(self, minutes: float, worker_count: int) -> int:
        """The choice is recorded, so that repeating the command resumes the run whatever the timing then is."""
        manifest, study = self.prepare_manifest(self.requested)
        self.time_budget = manifest.time_budget
        if self.time_budget.get("minutes") != minutes:
            timing, recorded = Timing(self.source, self.roles), directory.find_manifest(self.path)
            done = Study.model_validate(recorded["study"]) if recorded and recorded["finished"] else None
            done_seconds = timing.estimate_seconds(self.estimate_cost(done)) if done else 0
            parallelism = max(1, min(worker_count, torch.cuda.device_count()))

            def estimate_minutes(draws: int) -> float:
                sizes = study.sizes.model_copy(update=build_draw_sizes(draws))
                cost = self.estimate_cost(Study.model_validate(dict(study) | {"sizes": dict(sizes)}))
                return (STARTUP_SECONDS + (timing.estimate_seconds(cost) - done_seconds) / parallelism) / 60

            candidates = range(max(MIN_DRAWS, done.sizes.draws if done else 0), MAX_DRAWS + 1)
            limit = 1  # doubled first, since pricing many draws is slow
            while limit < len(candidates) and estimate_minutes(candidates[limit]) <= minutes:
                limit *= 2
            if not (count := bisect_right(candidates[:limit], minutes, key=estimate_minutes)):
                raise MechprobeError(
                    f"The smallest run of this study that can give verdicts needs about "
                    f"{ceil(estimate_minutes(candidates[0]))} minutes here. Allow that many, or take a smaller model."
                )
            self.time_budget = {"minutes": minutes, "draws": candidates[count - 1]}
        return int(self.time_budget["draws"])

    def complete_study(self, requested: Study) -> pd.DataFrame:
        """Compute the missing tasks and replace the published results. Return the claims."""
        manifest, study = self.prepare_manifest(requested)
        recorded, cost = directory.find_manifest(self.path), self.estimate_cost(study)
        extensions = requested.extensions | Extensions(judges=load_judge_functions(study, requested.active_judges))
        self.print_progress(f"{'Resuming' if recorded else 'Starting'} {self.path}: {describe_study(study, cost)}")
        self._loader = self._loader or ModelLoader(manifest, {WRITER: self.model} if self.model else None)
        self._prepare_models(manifest, self._loader, is_new=not recorded)
        if not (recorded and recorded["finished"]):
            directory.write_manifest(self.path, manifest)
        store = Store(
            self.path / directory.TASKS,
            manifest.identity,
            {role: own.identity for role, own in manifest.others.items()},
        )
        with ExitStack() as stack:
            complete_tasks = Worker(store, self._loader).complete_tasks
            if self.executor:
                logs = self.path.resolve().with_name(f"{self.path.resolve().name}.logs")
                complete_tasks = stack.enter_context(
                    supervise_workers(self.executor, Worker(store, ModelLoader(manifest)), logs)
                ).complete_tasks
            bar = create_bar(total=cost.total, disable=not self.progress or is_quiet(), smoothing=0.02, delay=0.1)
            scheduler = Scheduler(
                store, complete_tasks, self._create_importer(store), stack.enter_context(closing(bar)), cost.sum_by(0)
            )
            self._describe_writer(manifest, scheduler, is_finished=bool(recorded and recorded["finished"]))
            measurements = collect_measurements(study, extensions, scheduler, requested.active_judges)
            manifest.engine = self._describe_engine(READER, scheduler)
        if self.reuse:
            self.print_progress(f"Took {scheduler.imported_count:,} tasks from {self.reuse}.")
        manifest.tokens = round(sum(scheduler.token_counts.values()))
        if scheduler.computed_tokens > manifest.tokens / 10:
            manifest.tokens_per_second = round(scheduler.computed_tokens / scheduler.computing_seconds, 1)
        manifest.next_step = self._price_next_step(manifest, study, cost)
        publish_results(self.path, manifest, keep_explanation(self.path, measurements))
        return Run(self.path).tables["claims"]

    def _prepare_models(self, manifest: Manifest, loader: ModelLoader, *, is_new: bool) -> None:
        """A model that cannot be loaded, or is another, is refused here and leaves no trace."""
        if self.executor is None:
            if self.model or not manifest.model.revision or (is_new and not self.reuse):
                for role in [*(role for role, spec in self.roles.specs.items() if spec.steer and is_new), WRITER]:
                    loader(role)
        elif not manifest.model.revision:
            raise MechprobeError(f"{self.path} was made from a model in memory, which workers cannot load.")
        elif isinstance(self.source, Checkpoint):
            for checkpoint in (self.source, *self.roles.checkpoints.values()):
                checkpoint.download()  # once, and here, since a cluster's nodes may have no internet

    def _create_importer(self, store: Store) -> Callable[[Task], Arrays | None]:
        if not (reuse := self.reuse):
            return lambda task: None
        if directory.read_manifest(reuse)["format_version"] < FORMAT_VERSION:
            from mechprobe.study.legacy.units import create_rollout_importer

            return create_rollout_importer(reuse, store.identity)
        return lambda task: load_arrays(reuse / directory.TASKS / store.get_path(task).name)

    def _describe_writer(self, manifest: Manifest, scheduler: Scheduler, *, is_finished: bool) -> None:
        (result,) = scheduler.run_tasks([read_provenance.create_task("vector", WRITER)])
        manifest.model.weights = decode_json(result["provenance"])["weights"]
        if not is_finished:
            directory.write_manifest(self.path, manifest)
        if (engine := self._describe_engine(WRITER, scheduler))["why_plain"]:
            warning = " It shares no prefixes, so expect many times the estimated tokens." * (engine["path"] == "plain")
            self.print_progress(
                f"This model takes the slower {engine['path']} path, since {engine['why_plain']}.{warning}"
            )

    def _describe_engine(self, role: str, scheduler: Scheduler) -> dict[str, Any]:
        settings = self.requested.model_dump(include={"device", "device_map", "weights"})
        length = check_readable(self.requested, [(Renderer(self.template), self.window)])
        (result,) = scheduler.run_tasks([read_engine.create_task("engine", role, settings=settings, length=length)])
        return dict(decode_json(result["engine"]))

    def _price_next_step(self, manifest: Manifest, study: Study, cost: Cost) -> dict[str, Any]:
        """Draws are independent, so half the width takes four times as many."""
        if (draws := min(4 * study.sizes.draws, MAX_DRAWS)) == study.sizes.draws:
            return {}
        finished = manifest.model_copy(update={"finished": True})
        larger = resuming.extend_study(finished, self.requested.replace(sizes=build_draw_sizes(draws)))
        command = (
            f"{self.command} --draws={draws}"
            if self.command
            else f"mp.run_study(study.replace(sizes={build_draw_sizes(draws)}), out)"
        )
        return {"command": command, "draws": draws, "tokens": self.estimate_cost(larger).total - cost.total}


@define_computation(version=1)
def read_engine(model: Model, settings: dict[str, Any], length: int) -> Arrays:
    """Return how the model is run on sequences of `length` tokens. `settings` only enters the key."""
    engine = model.engine
    errors = {str(kernel): error._asdict() for kernel, error in engine.kernel_errors.items()}
    record = {"device": str(engine.device), "kernel": str(engine.config.kernel), "kernel_errors": errors}
    return {"engine": encode_json(record | {"path": model.path(length=length), "why_plain": model.why_plain()})}
