import os
import runpy
import sys
from functools import cache
from pathlib import Path

from mechprobe.study.config.examples import write_example

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

if os.environ.get("MECHPROBE_TEST_CARD"):  # see tests/devices
    import simdevice  # noqa: F401

import planted
import pytest
import tiny
import torch
import transformers
from hook_reference import HookReference
from hypothesis import HealthCheck, settings
from typer.testing import CliRunner

import mechprobe as mp
from mechprobe.cli.app import app

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
SLOWEST_FILES = ("test_examples.py", "test_planted.py", "test_planted_wider.py", "test_report.py", "test_roles.py")


def pytest_collection_modifyitems(items):
    """Workers take whole files, and finish together only if the long ones come first."""
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def stopping_model_path(tmp_path_factory):
    """The same weights, with a quarter of the vocabulary as stop tokens, so that free answers end."""
    path = tiny.build(tmp_path_factory.mktemp("terse"))
    transformers.GenerationConfig(eos_token_id=list(range(1, tiny.VOCAB, 4))).save_pretrained(path)
    return path


@pytest.fixture(scope="session")
def reference(folder):
    return tiny.oracle(folder)


@pytest.fixture(scope="session")
def model(folder):
    return mp.load(folder)


@pytest.fixture(scope="session")
def direction(model):
    return mp.contrast(
        model, [tiny.tokens(6, seed) for seed in range(4)], [tiny.tokens(7, seed) for seed in range(4, 8)]
    )


@pytest.fixture(scope="session")
def smol():
    return mp.load(SMOL)


@pytest.fixture(scope="session")
def gpt2():
    return mp.load(GPT2)


@pytest.fixture
def run_benchmark(monkeypatch, capsys):
    """Return a function that runs a script in benchmarks/ with arguments and returns its output."""
    directory = Path(__file__).parents[1] / "benchmarks"
    monkeypatch.syspath_prepend(directory)

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(directory / name), run_name="__main__")
        return capsys.readouterr().out

    return run_script


@pytest.fixture(scope="session")
def outside_data():
    """Other people's data with known answers, which is not part of this project."""
    path = Path(os.environ.get("MECHPROBE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not path.is_dir():
        pytest.skip("set MECHPROBE_TEST_DATA to a folder with the outside data")
    return path


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing takes most of a tiny run's time. This report still shows which tables it was made from."""
    monkeypatch.setattr("mechprobe.study.publishing.render_report", tiny.render_table_sizes)


@pytest.fixture(scope="session")
def run(folder, tmp_path_factory):
    """A small run with every stage. Tests that change it work on a copy."""
    settings = {"sources": None, "elicitations": ["prompted", "ablated"], "channel": True, "placebo": True}
    recipes, sizes = ["paper", "balanced", "baseline", "matched"], {"probes": 12, "n": [0, 3, 4], "draws": 3}
    study = tiny.study(folder, **settings, recipes=recipes, sizes=sizes)
    done = mp.run_study(study, tmp_path_factory.mktemp("run"), progress=False)
    done.explain(progress=False)
    return done


@pytest.fixture(scope="session")
def wide_run(stopping_model_path, tmp_path_factory):
    """With the wider channels, every outcome and each kind of judge, and with `text` explained."""
    judges = {"harm": {"question": "Is it harmful?", "high_score": "misaligned"}}
    judges |= {"has e": {"pattern": "e"}, "length": lambda question, answer: len(answer)}
    sizes = {"check_questions": 5, "draws": 5, "ladder_draws": 5, "n": [2, 3]}
    sizes |= {"text_tokens": [2, 4], "text_tries": 8, "said_tokens": 4}
    settings = {"recipes": ["balanced", "related", "text"], "outcomes": ["choice", "said", "tokens"]}
    study = tiny.study(
        stopping_model_path, placebo=True, **settings, judges=judges, text_filter={"drop": "e"}, sizes=sizes
    )
    done = mp.run_study(study, tmp_path_factory.mktemp("wide"), progress=False)
    done.explain(recipe="text", progress=False)
    return done


@pytest.fixture(scope="session")
def traits_run(stopping_model_path, tmp_path_factory):
    path = write_example(tmp_path_factory.mktemp("traits"), "trait")
    study = mp.Study.load(path, model=stopping_model_path, sizes=tiny.SMALL | {"text_tokens": 3})
    return mp.run_study(study, path.parent / "run", progress=False)


@pytest.fixture(scope="session")
def planted_tables(tmp_path_factory):
    """The tables that the unchanged command gives for a world of `planted`."""

    @cache
    def get_tables(world):
        study, out = planted.prepare(world, tmp_path_factory.mktemp("planted")), tmp_path_factory.mktemp(world)
        result = CliRunner().invoke(app, ["run", str(study), "--out", str(out)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return mp.Run.open(out).tables

    return get_tables


KINDS = {
    "llama": ("llama", {"attention_bias": True}),
    "gemma 2": ("gemma2", {"head_dim": 16, "final_logit_softcapping": 5.0, "attn_logit_softcapping": 5.0}),
    "gpt-2": ("gpt2", {"num_key_value_heads": "unset"}),
    "granite": ("granite", {"residual_multiplier": 0.5, "logits_scaling": 4.0, "embedding_multiplier": 3.0}),
}


@pytest.fixture(scope="session", params=KINDS)
def each_kind(request, tmp_path_factory):
    """A model, and transformers' own. All but GPT-2 have grouped keys."""
    kind, settings = KINDS[request.param]
    folder = tiny.build(tmp_path_factory.mktemp("kind"), kind, **settings)
    return mp.load(folder), tiny.oracle(folder)


@pytest.fixture(params=["packed", "cached", "plain"])
def models(each_kind, request, monkeypatch):
    """A model that reads and samples on one path, and its reference."""
    model, transformers_model = each_kind
    if request.param != "packed":
        monkeypatch.setattr(model.engine, "find_unpackable_reason", lambda sites: "the test selects another path")
    if request.param == "plain":
        monkeypatch.setattr(model.engine, "may_cache", lambda length: False)
    assert model.path() == request.param
    with torch.no_grad(), tiny.use_config(model, pass_size=9):
        yield model, HookReference(transformers_model)
