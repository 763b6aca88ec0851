"""Whatever happens to a run directory, its last finished results open, and finishing it gives an undisturbed run's."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import psutil
import pytest
import tiny
from hypothesis import example, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import mechprobe as mp
from mechprobe.cli.app import app

LEVELS = [{"sizes": {"draws": 2}}, {"sizes": {"draws": 3}}, {"sizes": {"draws": 3, "n": [2, 3]}, "channel": True}]
DAMAGE_KINDS = ["table", "task", "other", "measurements", "stray"]
ONE_CELL = {"categories": ["medical"], "recipes": ["balanced"]}


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def build_study(folder, level):
    return tiny.study(folder, **ONE_CELL | LEVELS[level])


def read_results(path):
    run = mp.Run.open(path)
    return {name: table.to_csv() for name, table in run.tables.items()} | {"vector": run.direction.vectors.tolist()}


@pytest.fixture(scope="module")
def without_figures():
    with patch("mechprobe.study.publishing.render_report", tiny.render_table_sizes):
        yield


@pytest.fixture(scope="module")
def get_expected(folder, model, tmp_path_factory, without_figures):
    @cache
    def compute_expected(level, explained):
        run = mp.run_study(build_study(folder, level), tmp_path_factory.mktemp("expected"), model=model, progress=False)
        if explained:
            run.explain(model=model, progress=False)
        return read_results(run.path), run.report.read_text()

    return compute_expected


@contextmanager
def interrupt_after(renames):
    """Every change to a directory is a rename. After that many, none succeeds again, as if the process were killed."""
    left = [renames]

    def count_calls(real):
        def rename(*arguments, **options):
            left[0] -= 1
            if left[0] < 0:
                raise KeyboardInterrupt
            return real(*arguments, **options)

        return rename

    with patch("os.replace", count_calls(os.replace)), patch("os.rename", count_calls(os.rename)):
        yield


def damage_file(path, kind, pick):
    targets = {
        "table": sorted(path.glob("tables/[a-z]*.csv")),
        "task": sorted(path.glob("tasks/*.safetensors")),
        "other": [path / "manifest.json", path / "alignment.safetensors", path / "report.html"],
        "measurements": [path / "measurements.safetensors"],
    }
    if kind == "stray":
        (path / "tables").mkdir(exist_ok=True)
        (path / "tables" / "Mine.csv").write_bytes("größe;€\n1;2;3".encode("cp1252"))
    elif targets[kind] and (file := targets[kind][pick % len(targets[kind])]).exists():
        content = file.read_bytes()
        file.write_bytes([content[: len(content) // 2], content.replace(b"0", b"\0"), b""][pick % 3])
        if pick % 2:
            file.unlink()


interruption = st.none() | st.integers(0, 70)
step = st.one_of(
    st.tuples(st.just("run"), st.integers(0, len(LEVELS) - 1), interruption),
    st.tuples(st.just("explain"), st.just(0), interruption),
    st.tuples(st.just("damage"), st.sampled_from(DAMAGE_KINDS), st.integers(0, 200)),
)


@settings(max_examples=6)
@given(st.lists(step, min_size=2, max_size=7))
@example([("explain", 0, None), ("run", 2, 3), ("run", 0, None)])
@example([("run", 2, None), ("explain", 0, None), ("damage", "table", 7), ("damage", "other", 0), ("run", 1, 40)])
@example([("explain", 0, None), ("run", 1, 35), ("damage", "stray", 0)])
@example([("explain", 0, None), ("damage", "measurements", 0), ("damage", "table", 1), ("explain", 0, None)])
def test_any_history(folder, model, get_expected, tmp_path_factory, steps):
    path = tmp_path_factory.mktemp("history")
    mp.run_study(build_study(folder, 0), path, model=model, progress=False)
    finished, damaged = (0, False), set()
    for action, what, when in steps:
        if action == "damage":
            damage_file(path, what, when)
            damaged.add(what)
            possible = [finished]
        else:
            level, had_no_measurements = max(finished[0], what), "measurements" in damaged
            goal = level, action == "explain" or (finished[1] and level == finished[0])
            try:
                with interrupt_after(10**6 if when is None else when):
                    if action == "run":
                        mp.run_study(build_study(folder, what), path, model=model, progress=False)
                    else:
                        mp.Run.open(path).explain(model=model, progress=False)
                possible, damaged = [goal], damaged & {"stray", "task"}
            except KeyboardInterrupt:
                possible = [finished, goal]
            except mp.MechprobeError as error:
                assert action == "explain" and "measurements" in damaged and "Repeat the" in str(error)
                possible = [finished]
            if action == "run" and had_no_measurements:  # the explanation is in that file
                possible.append((level, False))
        try:
            found = read_results(path)
        except mp.MechprobeError as error:  # a result and the measurements behind it were both destroyed
            assert "measurements" in damaged and damaged & {"table", "other"} and "Repeat the" in str(error)
            found = read_results(mp.run_study(build_study(folder, 0), path, model=model, progress=False).path)
            possible, damaged = [(level, False) for level, _ in possible], damaged & {"stray", "task"}
        (finished,) = {state for state in possible if get_expected(*state)[0] == found}
        assert "other" in damaged or (path / "report.html").read_text() == get_expected(*finished)[1]
    mp.run_study(build_study(folder, 2), path, model=model, progress=False).explain(model=model, progress=False)
    assert (read_results(path), (path / "report.html").read_text()) == get_expected(2, True)
    assert {file.stem for file in path.glob("tables/*")} - set(read_results(path)) == (
        {"Mine"} if "stray" in damaged else set()
    )


def test_report_writes_damaged_files_again(run, tmp_path):
    path = shutil.copytree(run.path, tmp_path / "run")
    files = [path / "manifest.json", path / "tables" / "claims.csv", path / "tables" / "steps.csv"]
    before = [file.read_bytes() for file in files[1:]]
    for file in files:
        file.write_bytes(file.read_bytes()[:100])
    damage_file(path, "stray", 0)
    assert invoke("report", path).exit_code == 0
    assert [file.read_bytes() for file in files[1:]] == before and json.loads(files[0].read_text())["finished"]


def test_a_run_with_no_manifest_left_says_how_to_recover(folder, tmp_path):
    study = build_study(folder, 0)
    expected = read_results(mp.run_study(study, tmp_path / "run", progress=False).path)
    for file in tmp_path.rglob("manifest.json"):
        file.write_text("{")
    assert "into a new, empty directory" in invoke("report", tmp_path / "run").output
    tasks = shutil.copytree(tmp_path / "run" / "tasks", tmp_path / "new" / "tasks")
    before = {file: file.stat().st_mtime_ns for file in tasks.glob("*.safetensors")}
    assert read_results(mp.run_study(study, tmp_path / "new", progress=False).path) == expected
    assert before == {file: file.stat().st_mtime_ns for file in tasks.glob("*.safetensors")}


def test_report_replaces_nothing_but_a_report(run, tmp_path):
    for name in ("questions.csv", "page.html"):
        (mine := tmp_path / name).write_text("<title>Mine</title>")
        result = invoke("report", run.path, "--out", mine)
        assert (
            result.exit_code == 1 and "is not a report" in result.output and mine.read_text() == "<title>Mine</title>"
        )
    for runs in ([run.path, run.path], [run.path], [run.path, run.path]):
        assert invoke("report", *runs, "--out", tmp_path / "new.html").exit_code == 0


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL])
def test_workers_end_with_their_command(folder, tmp_path, sent):
    (tmp_path / "study.toml").write_text(f'model = {json.dumps(str(folder))}\npreset = "smoke"\n[sizes]\ndraws = 300')
    arguments = [sys.executable, "-m", "mechprobe", "run", tmp_path, "--out", tmp_path / "run", "--workers", "1"]
    command, deadline = psutil.Popen(arguments, stderr=subprocess.DEVNULL), time.monotonic() + 180
    while not list(tmp_path.glob("run/tasks/*.safetensors")):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    (worker,) = (child for child in command.children() if "resource_tracker" not in str(child.cmdline()))
    command.send_signal(sent)
    command.wait()
    try:
        while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE:
            assert len(list(tmp_path.glob("run/tasks/read-*"))) < 200 and time.monotonic() < deadline
            time.sleep(0.1)
    finally:
        if worker.is_running():
            worker.kill()


@pytest.mark.parametrize("key", ["account", "partition", "memory"])
def test_a_slurm_setting_cannot_become_a_command(key):
    with pytest.raises(mp.MechprobeError, match=f"slurm.{key}"):
        mp.Study.load(slurm={key: "lab\necho hello"})
