"""A run survives interruption, refuses another study, and gives the same results on any number of workers."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest
import tiny
from tiny import assert_same_tables
from typer.testing import CliRunner

import mechprobe as mp
from mechprobe.cli.app import app
from mechprobe.runs import directory, executors
from mechprobe.runs.worker import REQUIRES_GPU

pytestmark = pytest.mark.usefixtures("no_figures")
SIZES = {"draws": 12, "n": [2, 3]}


@pytest.fixture(scope="module")
def study(folder):
    return tiny.study(
        folder,
        sizes=SIZES,
        slurm={"jobs": 2, "gpus": 0, "cpus": 1, "minutes": 10, "options": {"comment": "a-test", "requeue": True}},
    )


@pytest.fixture(scope="module")
def undisturbed(study, tmp_path_factory):
    return mp.run_study(study, tmp_path_factory.mktemp("undisturbed"), progress=False)


@pytest.fixture
def copied(undisturbed, tmp_path):
    return shutil.copytree(undisturbed.path, tmp_path / "run")


def build_command(study, out):
    sizes = "\n".join(f"{key} = {value}" for key, value in (tiny.SMALL | SIZES).items())
    (file := out.with_suffix(".toml")).write_text(
        f'model = {json.dumps(study.model)}\npreset = "smoke"\ncategories = ["medical", "sports"]\n'
        f'sources = ["medical"]\nelicitations = ["prompted"]\nrecipes = ["paper", "balanced"]\n'
        f'outcomes = ["behaviour"]\n[sizes]\n{sizes}'
    )
    return ["run", str(file), "--out", str(out)]


def list_tasks(path):
    """Without the engine's description, which is keyed by the longest sequence and holds no measurement."""
    files = [file for file in path.glob("tasks/*.safetensors") if not file.name.startswith("engine-")]
    return {file.name: file.stat().st_mtime_ns for file in files}


def read_files(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_run_resumes(study, undisturbed, tmp_path, sent):
    out = tmp_path / "run"
    arguments = [sys.executable, "-m", "mechprobe", *build_command(study, out)]
    listen = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  a background shell ignores it
    process = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, preexec_fn=listen)
    wait_until(lambda: len(list_tasks(out)) > 16)
    process.send_signal(sent)
    output, before = process.communicate()[1], list_tasks(out)
    assert len(before) < len(list_tasks(undisturbed.path)) and "Traceback" not in output
    if sent == signal.SIGINT:
        assert process.returncode == 130 and "repeat the same command" in output
    assert_same_tables(mp.run_study(study, out, progress=False), undisturbed)
    assert list_tasks(out).items() >= before.items()


def test_a_full_disk_is_reported_and_survived(study, undisturbed, tmp_path, monkeypatch):
    def fsync(descriptor):
        if len(list_tasks(tmp_path / "run")) >= 10:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        result = CliRunner().invoke(app, build_command(study, tmp_path / "run"), catch_exceptions=False)
    assert result.exit_code == 1 and "Free some space" in result.output and not list(tmp_path.rglob("*.partial"))
    assert_same_tables(mp.run_study(study, tmp_path / "run", progress=False), undisturbed)


def test_damaged_tasks_are_redone_and_no_others(study, undisturbed, copied):
    cut, zeroed = next(copied.glob("tasks/rollouts-*")), next(copied.glob("tasks/read-*"))
    cut.write_bytes(cut.read_bytes()[:90])
    zeroed.write_bytes(zeroed.read_bytes()[:-40] + bytes(40))
    before = list_tasks(copied)
    assert_same_tables(mp.run_study(study, copied, progress=False), undisturbed)
    assert {name for name, _ in list_tasks(copied).items() - before.items()} == {cut.name, zeroed.name}


def test_extending_computes_only_what_is_new(study, copied, tmp_path):
    before, larger = list_tasks(copied), study.replace(sizes={"draws": 13, "n": [2, 3, 4]}, channel=True)
    extended, fresh = (mp.run_study(larger, path, progress=False) for path in (copied, tmp_path / "fresh"))
    assert list_tasks(copied).items() >= before.items() and set(list_tasks(copied)) == set(list_tasks(fresh.path))
    assert_same_tables(extended, fresh)
    assert_same_tables(mp.run_study(study, copied, progress=False), fresh)


GROWTH = {
    "recipes": ({"recipes": ["paper", "balanced"]}, {"read"}),
    "sources": ({"sources": ["sports", "medical"]}, {"rollouts", "probes", "read"}),
    "elicitations": ({"elicitations": ["prompted", "ablated"]}, {"probes", "read"}),
    "placebo": ({"placebo": True}, None),
    "draws": ({"sizes": {"draws": 7}}, {"rollouts", "probes", "read"}),
    "rollouts": ({"sizes": {"rollouts": 3}}, None),
    "fit questions": ({"sizes": {"fit_questions": 3}}, None),
    "probes": ({"sizes": {"probes": 8, "rollout_tokens": 5}}, None),
}


@pytest.mark.parametrize("name", GROWTH)
def test_a_run_grows_in_any_way_and_keeps_what_is_valid(folder, model, tmp_path, name):
    growth, new_stages = GROWTH[name]
    small = tiny.study(folder, sizes={"draws": 3}, recipes=["balanced"])
    before = list_tasks(mp.run_study(small, tmp_path / "run", model=model, progress=False).path)
    larger = small.replace(**growth)
    grown = mp.run_study(larger, tmp_path / "run", model=model, progress=False)
    fresh = mp.run_study(grown.study, tmp_path / "fresh", model=model, progress=False)
    assert_same_tables(grown, fresh, atol=1e-4)
    assert set(grown.study.recipes) == set(larger.recipes) and grown.study.sizes == larger.sizes
    assert list_tasks(grown.path).items() >= before.items()
    if new_stages:
        assert set(before) <= set(list_tasks(fresh.path))
        assert {file.partition("-")[0] for file in set(list_tasks(grown.path)) - set(before)} == new_stages


@pytest.mark.parametrize(("first", "added"), [("balanced", "matched"), ("text", "balanced")])
def test_adding_a_recipe_keeps_every_draw_of_the_others(folder, model, tmp_path, first, added):
    study = tiny.study(folder, recipes=[first], sizes={"draws": 3, "comparison_draws": 2, "ladder_draws": 2})
    before = mp.run_study(study, tmp_path, model=model, progress=False).values(recipe=first)
    after = mp.run_study(study.replace(recipes=[first, added]), tmp_path, model=model, progress=False)
    assert before.draw.nunique() == 3 and after.values(recipe=first).equals(before)


def test_settings_that_come_with_a_new_outcome_act_and_stay(folder, model, tmp_path):
    first = tiny.study(folder, recipes=["balanced"])
    mp.run_study(first, tmp_path, model=model, progress=False)
    later = first.replace(outcomes=["said"], judges={"mine": {"pattern": "e"}}, sizes={"said_tokens": 3})
    samples = mp.run_study(later, tmp_path, model=model, progress=False).tables["samples"]
    repeated = mp.run_study(first, tmp_path, model=model, progress=False)
    assert repeated.study.sizes.said_tokens == 3 < first.sizes.said_tokens
    assert repeated.tables["samples"].equals(samples) and set(samples.judge) == {"mine"}


def test_explain_keeps_a_users_table_of_the_same_name(copied):
    (own := copied / "tables" / "conclusions.csv").write_text("mine")
    with pytest.raises(mp.MechprobeError, match="Rename the file"):
        mp.Run.open(copied).explain(progress=False)
    assert own.read_text() == "mine"


def test_a_file_system_without_flock_is_refused_and_keeps_no_lock(study, tmp_path, monkeypatch):
    def raise_enosys(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", raise_enosys)
    with pytest.raises(mp.MechprobeError, match="does not support flock"):
        mp.run_study(study, tmp_path / "run", progress=False)
    assert not (tmp_path / "run").exists()


def test_extending_removes_a_stale_explanation_and_no_file_of_the_users(study, copied):
    mp.Run.open(copied).explain(progress=False)
    (copied / "tables" / "mine.csv").write_text("a\n1\n")
    assert "flips" in mp.run_study(study.replace(channel=True), copied, progress=False).tables
    assert "flips" not in mp.run_study(study.replace(sizes={"draws": 13}), copied, progress=False).tables
    assert {"flips", "mine"} & {file.stem for file in copied.glob("tables/*")} == {"mine"}


def test_an_edited_or_hooked_model_never_serves_the_named_one(study, folder, tmp_path):
    edited = mp.load(folder)
    edited.hooked.blocks[1].mlp.out.weight.data.zero_()
    mp.run_study(study.replace(sizes={"draws": 2}), tmp_path / "run", model=edited, progress=False)
    with pytest.raises(mp.MechprobeError, match="model's weights"):
        mp.run_study(study, tmp_path / "run", progress=False)
    rotary = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    hooked = mp.load(tiny.build(tmp_path / "plain", rope_parameters=rotary))
    hooked.hooked.add_hook("blocks.0.hook_resid_post", lambda x, hook: x + 1)
    with pytest.raises(mp.MechprobeError, match="hooks of your own"):
        mp.run_study(study, tmp_path / "hooked", model=hooked, progress=False)


def test_a_finished_run_loads_no_model(study, copied, monkeypatch):
    monkeypatch.setattr("mechprobe.study.collect.loader.load", None)
    assert mp.run_study(study, copied, progress=False).report.exists()


@pytest.mark.parametrize("change", ["weights", "in memory", "template", "precision", "persona", "seed", "design"])
def test_another_model_or_study_is_refused_and_the_directory_untouched(study, folder, copied, tmp_path, change):
    model = None
    if change == "weights":
        study = study.replace(model=str(tiny.build(tmp_path / "other", seed=1)))
    elif change == "in memory":
        model = mp.load(folder)
        model.hooked.blocks[1].mlp.out.weight.data[3, 4] += 1e-3
    elif change == "template":
        other = shutil.copytree(folder, tmp_path / "other")
        (other / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("<|end|>", "<|end|> "))
        study = study.replace(model=str(other))
    elif change == "persona":
        study = study.replace(
            categories=study.categories | {"sports": {"personas": [{"aligned": "a", "misaligned": "b"}]}}
        )
    else:
        study = study.replace(
            **{"precision": {"precision": "bfloat16"}, "seed": {"seed": 1}, "design": {"design": "crossed"}}[change]
        )
    before = read_files(copied)
    with pytest.raises(mp.MechprobeError, match="holds another run"):
        mp.run_study(study, copied, model=model, progress=False)
    assert read_files(copied) == before


def test_the_same_weights_resume_from_memory_or_from_another_path(study, folder, undisturbed, copied, tmp_path):
    before = list_tasks(copied)
    mp.run_study(study, copied, model=mp.load(folder), progress=False)
    mp.run_study(study.replace(model=str(shutil.copytree(folder, tmp_path / "moved"))), copied, progress=False)
    assert list_tasks(copied) == before


def test_foreign_directories_newer_formats_and_second_writers_are_refused(study, copied, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(mp.MechprobeError, match="holds other files"):
        mp.run_study(study, tmp_path, progress=False)
    with directory.lock_directory(copied), pytest.raises(mp.MechprobeError, match="Another mechprobe"):
        mp.run_study(study, copied, progress=False)
    (copied / "manifest.json").write_text(json.dumps(mp.Run.open(copied).manifest | {"format_version": 7}))
    for attempt in (lambda: mp.Run.open(copied), lambda: mp.run_study(study, copied)):
        with pytest.raises(mp.MechprobeError, match="format version 7"):
            attempt()


def test_a_run_directory_holds_no_pickle(run):
    kinds = {file.suffix for file in run.path.rglob("*") if file.is_file() and file.name != ".lock"}
    assert kinds == {".json", ".html", ".safetensors", ".csv"}


def record_starts(monkeypatch, executor_class, get_record):
    """Return a list that receives `get_record(executor)` whenever an executor has started its workers."""
    records, start_workers = [], executor_class.start_workers

    def start_and_record(executor, *arguments):
        start_workers(executor, *arguments)
        records.append(get_record(executor))

    monkeypatch.setattr(executor_class, "start_workers", start_and_record)
    return records


def test_local_workers_share_the_work_and_one_may_die(study, undisturbed, tmp_path, monkeypatch):
    processes = record_starts(monkeypatch, executors.LocalExecutor, lambda executor: executor.processes[0])
    killer = threading.Thread(
        target=lambda: (wait_until(lambda: len(list_tasks(tmp_path / "run")) > 16), processes[0].kill())
    )
    killer.start()
    assert_same_tables(mp.run_study(study, tmp_path / "run", workers=2, progress=False), undisturbed, atol=1e-4)
    killer.join()
    assert len(processes) == 1


def test_workers_that_keep_failing_end_in_a_message(study, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    with pytest.raises(mp.MechprobeError, match="exited 3 times without a result"):
        mp.run_study(study, tmp_path / "run", workers=1, progress=False)


@pytest.mark.skipif("MECHPROBE_TEST_SLURM" not in os.environ, reason="run under tests/with-slurm.sh")
def test_slurm_jobs_restart_after_a_cancel_and_compute_a_users_extensions(study, tmp_path, monkeypatch):
    class Norm(mp.Readout):
        def measure(self, x, layer):
            return x.norm(dim=-1)

    def select_first_probes(draw):
        return mp.AnswerCode(draw.probes.probe[:1], draw.probes.probe[1:2])

    extended = study.replace(recipes=[select_first_probes], outcomes=[{"norm": Norm()}])
    job_ids = record_starts(monkeypatch, executors.SlurmExecutor, lambda executor: executor.job_id)
    monkeypatch.setattr(executors.SlurmExecutor, "poll_seconds", 0.5)
    monkeypatch.setenv("SQUEUE_PARTITION", "another")  # would hide the jobs, which would be submitted again
    canceller = threading.Thread(
        target=lambda: (wait_until(lambda: job_ids), subprocess.run(["scancel", job_ids[0]], check=True))
    )
    canceller.start()
    run = mp.run_study(extended, tmp_path / "run", slurm=True, progress=False)
    canceller.join()
    assert len(job_ids) == 2 and not list(tmp_path.rglob("*.pickle")) and "norm" in run.tables
    assert_same_tables(run, mp.run_study(extended, tmp_path / "local", progress=False), atol=1e-4)


def test_slurm_options_reach_sbatch_and_weights_are_fetched_first(study, tmp_path, monkeypatch):
    events = []

    def record_command(*arguments):
        events.append(arguments)
        if arguments[0] == "squeue":
            raise KeyboardInterrupt
        return subprocess.CompletedProcess(arguments, 0, "17;east\n", "")

    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(executors, "_run_slurm_command", record_command)
    monkeypatch.setattr(executors.SlurmExecutor, "poll_seconds", 0)
    monkeypatch.setattr("mechprobe.models.checkpoint.Checkpoint.download", lambda self: events.append("fetched"))
    slurm = {"gres": "gpu:h100:2", "constraint": "a100|h100", "qos": "long", "options": {"mail-type": "END"}}
    with pytest.raises(KeyboardInterrupt):
        mp.run_study(study.replace(slurm=slurm), tmp_path / "run", slurm=True, progress=False)
    fetched, sbatch, squeue, scancel = events
    assert {"--gres=gpu:h100:2", "--constraint=a100|h100", "--qos=long", "--mail-type=END"} <= set(sbatch)
    assert fetched == "fetched" and "--gpus-per-node" not in str(sbatch)
    assert f"HF_HUB_OFFLINE=1 {REQUIRES_GPU}=1" in sbatch[-1]
    assert "--clusters=east" in squeue and scancel == ("scancel", "--clusters=east", "17")
    with pytest.raises(mp.MechprobeError, match=r"slurm\.options"):
        study.replace(slurm={"options": {"comment": "a\nrm x"}})
