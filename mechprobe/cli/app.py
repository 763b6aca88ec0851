"""The command line. Each command imports what it needs, so that `--help` is instant."""

import errno
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from mechprobe import __version__
from mechprobe.errors import MechprobeError

app = typer.Typer(
    help="Measure and explain how a persona crosses between conversations through yes/no answers.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


class Preset(StrEnum):
    smoke = "smoke"
    quick = "quick"
    paper = "paper"


class Example(StrEnum):
    trait = "trait"
    adapter = "adapter"
    two_models = "two-models"
    numbers = "numbers"
    in_context = "in-context"


class ImageFormat(StrEnum):
    png = "png"
    svg = "svg"
    pdf = "pdf"


StudyFile = Annotated[
    Path | None, typer.Argument(metavar="[STUDY]", help="A study.toml; the bundled study by default.")
]
ModelName = Annotated[str | None, typer.Option(help="A Hugging Face name or a directory, in place of the study's.")]
ReaderName = Annotated[str | None, typer.Option(help="Another model, to read what the first one writes.")]
PresetName = Annotated[Preset | None, typer.Option(help="The sizes; quick unless the study says otherwise.")]
Channel = Annotated[bool, typer.Option("--channel", help="Also measure what each probe does alone.")]
Device = Annotated[str | None, typer.Option(help="cuda, mps or cpu; the best available by default.")]
ConditionFilter = Annotated[str | None, typer.Option(help="Explain only among these conditions.")]


def _print_escaped(text: str, *, err: bool = False) -> None:
    """Print `text` with its control characters escaped, so that text from a file cannot drive the terminal."""
    typer.echo(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text), err=err)


def _exit_with_error(message: str, code: int = 1) -> NoReturn:
    _print_escaped(message, err=True)
    raise typer.Exit(code)


@contextmanager
def _report_errors(*, resumable: bool = False) -> Iterator[None]:
    resume = " Finished tasks are saved: repeat the same command to resume." if resumable else ""
    try:
        yield
    except MechprobeError as error:
        _exit_with_error(f"Error: {error}")
    except KeyboardInterrupt:
        _exit_with_error(f"\nInterrupted.{resume}", 130)
    except BrokenPipeError:
        raise
    except OSError as error:
        remedy = " Free some space." if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        _exit_with_error(f"Error: {error}.{remedy}{resume}")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("out of memory|allocate memory", str(error)):
            raise
        _exit_with_error(f"Error: out of memory. Free some, or take a smaller model.{resume}")


def _drop_unset(**options: Any) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None and value is not False}
    return {name: str(value) if isinstance(value, Preset) else value for name, value in given.items()}


def _show_version(is_requested: bool) -> None:
    if is_requested:
        _print_escaped(f"mechprobe {__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def run(
    study: StudyFile = None,
    model: ModelName = None,
    reader: ReaderName = None,
    reuse: Annotated[Path | None, typer.Option(metavar="RUN", help="Take what this run has already computed.")] = None,
    preset: PresetName = None,
    out: Annotated[Path | None, typer.Option(help="The run directory; runs/MODEL-PRESET-seedS by default.")] = None,
    seed: Annotated[int | None, typer.Option(help="Decides the split, the rollouts and the draws.")] = None,
    draws: Annotated[int | None, typer.Option(min=2, help="Whole repeats of the experiment.")] = None,
    channel: Channel = False,
    device: Device = None,
    workers: Annotated[int, typer.Option(min=0, help="Local worker processes, one for each GPU.")] = 0,
    slurm: Annotated[bool, typer.Option("--slurm", help="Run the tasks as a Slurm job array.")] = False,
    within: Annotated[
        float | None,
        typer.Option(help="Add draws until each headline half-width is at most this share of the personas' gap."),
    ] = None,
    minutes: Annotated[float | None, typer.Option(help="Choose the number of draws that fits in this time.")] = None,
) -> None:
    """Run the whole study. Repeat the command to resume it."""
    with _report_errors(resumable=True):
        from mechprobe.study.config.sizes import build_draw_sizes
        from mechprobe.study.config.study_file import read_study

        changes = _drop_unset(model=model, reader=reader, preset=preset, seed=seed, channel=channel, device=device)
        settings, ignored_columns = read_study(study, changes | ({"sizes": build_draw_sizes(draws)} if draws else {}))
        for file, columns in ignored_columns.items():
            if columns:
                _print_escaped(f"Ignored in {file}: {', '.join(columns)}", err=True)
        from mechprobe.study.runner import run_study

        options = changes | _drop_unset(out=out, slurm=slurm, workers=workers or None)
        words = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
        command = shlex.join(["mechprobe", "run", *([str(study)] if study else []), *words])
        finished = run_study(
            settings, out, workers=workers, slurm=slurm, reuse=reuse, command=command, within=within, minutes=minutes
        )
        _print_escaped(f"\n{finished.summarise()}")


@app.command()
def init(
    directory: Annotated[Path, typer.Argument(metavar="DIR")],
    example: Annotated[Example | None, typer.Option(help="Another study than the bundled one.")] = None,
) -> None:
    """Write a study.toml and its data files, to edit."""
    with _report_errors():
        from mechprobe.study.config.examples import write_example

        path = write_example(directory, example)
        first = f" First make the adapter: python {directory / 'train.py'}" if example == Example.adapter else ""
        _print_escaped(f"Wrote {path} and its data. Edit them, then check them with `mechprobe plan`.{first}")


@app.command()
def plan(
    study: StudyFile = None,
    model: ModelName = None,
    reader: ReaderName = None,
    preset: PresetName = None,
    channel: Channel = False,
) -> None:
    """Validate a study, and show what it will cost. Loads no weights."""
    with _report_errors():
        from mechprobe.study.config.study_file import read_study

        settings, ignored = read_study(study, _drop_unset(model=model, reader=reader, preset=preset, channel=channel))
        from mechprobe.cli.plan import describe_plan

        _print_escaped("\n".join(describe_plan(settings, ignored)))


@app.command()
def check(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name or a directory.")],
    study: Annotated[Path | None, typer.Option(help="Take personas, probes and answers from this study.")] = None,
    device: Device = None,
) -> None:
    """Test mechprobe on a model, in about a minute."""
    with _report_errors():
        from mechprobe.cli.check import check_named_model
        from mechprobe.study.config.study_file import Study

        failed = False
        for result in check_named_model(Study.load(study, **_drop_unset(model=model, device=device))):
            _print_escaped(f"{result.status:<5}{result.name:<24}{result.detail}")
            failed |= result.status == "FAIL"
    if failed:
        _exit_with_error("A check failed: do not trust mechprobe's numbers on this model.")


@app.command()
def explain(
    directory: Annotated[Path, typer.Argument(metavar="RUN")],
    recipe: ConditionFilter = None,
    elicitation: ConditionFilter = None,
    source: ConditionFilter = None,
    target: ConditionFilter = None,
    n: Annotated[int | None, typer.Option(help="The largest by default.")] = None,
    device: Device = None,
) -> None:
    """Find the sign flips in a run, and trace them by patching."""
    with _report_errors():
        from mechprobe.study.run import Run

        opened = Run.open(directory)
        sentences = opened.explain(
            device=device, recipe=recipe, elicitation=elicitation, source=source, target=target, n=n
        )
        _print_escaped("\n".join(["", *sentences, "", f"Report: {opened.report}"]))


@app.command()
def report(
    directories: Annotated[list[Path], typer.Argument(metavar="RUN...")],
    out: Annotated[Path | None, typer.Option(help="The page; the run's report.html, or comparison.html.")] = None,
    figures: Annotated[Path | None, typer.Option(help="Also save each figure in this directory.")] = None,
    image_format: Annotated[ImageFormat, typer.Option("--format", help="Of those figures.")] = ImageFormat.png,
) -> None:
    """Redraw a run's report, or compare several runs. Loads no model."""
    with _report_errors():
        from mechprobe.study.report.page import save_figures, write_report
        from mechprobe.study.run import Run

        opened = [Run.open(directory) for directory in directories]
        page = out or (opened[0].report if len(opened) == 1 else Path("comparison.html"))
        if is_own_report := len(opened) == 1 and page.resolve() == opened[0].report.resolve():
            opened[0].rewrite_report()
        runs = [run.prepare_report() for run in opened]
        if not is_own_report:
            write_report(runs, page)
        if figures:
            _print_escaped(f"Saved {len(save_figures(runs, figures, image_format))} figures in {figures}.")
        _print_escaped(f"Report: {page}")


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    app()
