"""On an accelerator. `make test` runs these on the pretend one in simdevice.py, and `make gpu` on a real one."""

import gc
import importlib
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

import operations
import pytest
import tiny
import torch
from tiny import tokens

import mechprobe as mp
from mechprobe.cli.check import check_model
from mechprobe.engine import devices
from mechprobe.engine.kernels import selection
from mechprobe.errors import TooLargeError
from mechprobe.models.checkpoint import Checkpoint
from mechprobe.models.placement import Footprint
from mechprobe.runs import executors

GPU = torch.device(devices.select_device(), 0)
pretend = sys.modules.get("simdevice")
pytestmark = pytest.mark.skipif(GPU.type == "cpu", reason="needs an accelerator, or MECHPROBE_TEST_CARD=pretend")
only_pretend = pytest.mark.skipif(pretend is None, reason="changes or watches the pretend accelerator")
LARGER = {"hidden_size": 256, "intermediate_size": 896, "num_hidden_layers": 16, "vocab_size": 8000}


@pytest.fixture(autouse=True)
def reset_gpu():
    gc.collect()
    yield
    if pretend:
        pretend.state.capacity, pretend.state.float64, pretend.state.fault = None, True, None
        devices.has_float64.cache_clear()


@pytest.fixture(scope="module")
def on_cpu(folder, tmp_path_factory):
    model, scratch = mp.load(folder, device="cpu"), tmp_path_factory.mktemp("cpu")
    return operations.toolkit(model, "cpu", scratch), operations.study(folder, model, scratch / "run")


@pytest.fixture(scope="module")
def larger(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("larger"), dtype=torch.bfloat16, noise=0.02, **LARGER)


@pytest.fixture
def tensor_cores(monkeypatch):
    """The timings of a large model on a real GPU."""
    seconds = {"stock": 10, "three terms": 3, "two terms": 2}
    monkeypatch.setattr(selection, "measure_matmul_seconds", lambda kernel, *_, **__: seconds[kernel.name])


def held(index=0):
    gc.collect()
    return pretend.state.live[index]


@contextmanager
def peak_above_start():
    start = pretend.state.peak[0] = held()
    yield lambda: pretend.state.peak[0] - start


@contextmanager
def waits():
    """Yields a function that says how often the host has waited for the GPU."""
    if pretend:
        with pretend.counting() as tally:
            yield tally["syncs"].total
        return
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        yield lambda: sum("synchroniz" in str(one.message) for one in caught)
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("setting", ["one GPU", "two GPUs", "no float64", "little memory", "default device"])
def test_every_operation_gives_the_cpus_results(folder, on_cpu, tmp_path, request, setting):
    if setting in ("no float64", "little memory") and not pretend:
        pytest.skip("needs the pretend accelerator")
    if setting == "two GPUs" and len(devices.list_devices(GPU)) < 2:
        pytest.skip("needs two GPUs")
    if setting == "no float64":
        pretend.state.float64 = False
        devices.has_float64.cache_clear()
    elif setting == "little memory":
        pretend.state.capacity = held() + 4 * 2**20
    elif setting == "default device":
        torch.set_default_device(GPU)
        request.addfinalizer(lambda: torch.set_default_device(None))
    model = mp.load(folder, device_map="auto" if setting == "two GPUs" else None)
    assert len(model.engine.accelerators) == (2 if setting == "two GPUs" else 1) and not model.why_plain()
    found = operations.toolkit(model, GPU, tmp_path), operations.study(folder, model, tmp_path / "run")
    torch.testing.assert_close(found[0], on_cpu[0], atol=2e-4, rtol=1e-4, equal_nan=True)
    torch.testing.assert_close(found[1], on_cpu[1], atol=2e-3, rtol=2e-3, equal_nan=True)


def test_a_read_and_a_decoding_step_seldom_wait_for_the_gpu(tmp_path):
    model = mp.load(tiny.build(tmp_path, num_hidden_layers=32))
    vector = mp.contrast(model, [tokens(5)], [tokens(5, 1)])
    prompts = [tokens(250, context) + tokens(20, question) for context in (1, 2) for question in (3, 4)]
    readouts = {"scores": mp.LogProb([[tokens(64, 5), tokens(64, 6)]] * 4), "along": mp.Projection(vector)}
    with model.steer(vector, layers=None, strength=0.01), waits() as count:
        computed = model.read(prompts, readouts).tokens
        assert 0 < count() <= 10 * computed / 1000
    counts = []
    for max_tokens in (2, 8):
        with waits() as count:
            model.generate(prompts, samples=32, max_tokens=max_tokens, top_p=0.3)
            counts.append(count())
    assert 0 < counts[1] - counts[0] <= 4 * 6


@only_pretend
@pytest.mark.parametrize("sample_count", [1, 4])
def test_the_operations_of_a_decoding_step(tmp_path, tensor_cores, sample_count):
    counts = {}
    for layer_count in (2, 4):
        model = mp.load(tiny.build(tmp_path / str(layer_count), dtype=torch.bfloat16, num_hidden_layers=layer_count))
        for max_tokens in (2, 3):
            with pretend.counting() as tally:
                model.generate([tokens(5), tokens(7, 1)], samples=sample_count, max_tokens=max_tokens, temperature=0)
            counts[layer_count, max_tokens] = tally["kernels"]
    by_operation = (counts[4, 3] - counts[4, 2]) - (counts[2, 3] - counts[2, 2])
    assert model.engine.config.kernel.term_count == 2 and 0 < by_operation.total() / 2 <= 35, by_operation


@only_pretend
@pytest.mark.parametrize(("kind", "path"), [("llama", "packed"), ("mixtral", "packed"), ("bloom", "cached")])
def test_no_weight_is_upcast_or_split(tmp_path, tensor_cores, kind, path):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_key_value_heads": 4, "tie_word_embeddings": True}
    model = mp.load(tiny.build(tmp_path, kind, dtype=torch.bfloat16, noise=0.02, **sizes))
    odds, large_results = mp.LogOdds([[7]], [[8]]), []

    def run_calls():
        model.read([tokens(9)], {"odds": odds})
        model.generate([tokens(3)], max_tokens=2)
        if path == "packed":
            mp.compute_gradients(model, [tokens(3)], odds)

    def record_result(name, result):
        if torch.is_tensor(result) and result.numel() >= 128 * 128:
            large_results.append(name)
        return result

    run_calls()  # the self-tests take the plain path
    pretend.state.fault = record_result
    run_calls()
    assert model.path() == path and not large_results
    model.read([tokens(9)], {"odds": odds}, path="plain")
    assert large_results


@only_pretend
def test_a_long_prompt_takes_large_attention_tiles(tmp_path):
    model = mp.load(tiny.build(tmp_path, num_hidden_layers=1, max_position_embeddings=8192))
    model.read([tokens(4)], {"x": mp.Activations()})  # the first read runs self-tests
    with pretend.counting() as tally:
        model.read([tokens(8192)], {"x": mp.Activations()})
    assert 0 < tally["kernels"]["scaled_dot_product_attention"] <= 8192 / 256 / 2


def test_small_units_share_passes(folder, tmp_path, monkeypatch):
    model, sizes = mp.load(folder), []
    real = mp.Model.read_together
    monkeypatch.setattr(mp.Model, "read_together", lambda *a, **k: (sizes.append(len(a[1])), real(*a, **k))[1])
    mp.run_study(tiny.study(folder), tmp_path, model=model, progress=False)
    assert max(sizes) > 1 and mp.load(folder, precision="bfloat16").reads_together == 1


def test_check_shows_the_kernel_and_a_run_records_it(tmp_path, tensor_cores):
    larger = tiny.build(tmp_path / "model", dtype=torch.bfloat16, noise=0.02)
    model = mp.load(larger, weights="half")
    study = tiny.study(larger, categories=["medical"], recipes=["paper"], sizes={"probes": 3})
    results = {result.name: result for result in check_model(model, study)}
    assert results["kernel"].detail.startswith("two bfloat16 terms") and "of float64" in results["kernel"].detail
    assert results["packed against plain"].status == "ok"
    engine = mp.run_study(study, tmp_path / "run", model=model, progress=False).manifest["engine"]
    assert engine["kernel"].startswith("two") and 0 < engine["kernel_errors"][engine["kernel"]]["token"] <= 5e-4


@only_pretend
def test_a_gpu_that_computes_wrongly_is_refused_and_mps_is_passed_over(folder, monkeypatch, caplog):
    pretend.state.fault = lambda name, result: result * 1.01 if name == "silu" else result
    with pytest.raises(mp.MechprobeError, match="differs from the CPU's"):
        mp.load(folder)
    monkeypatch.setattr("mechprobe.models.loading._DOUBTFUL", GPU.type)
    assert mp.load(folder).engine.device.type == "cpu" and "Going on with the CPU" in caplog.text
    with pytest.raises(mp.MechprobeError, match="differs from the CPU's"):
        mp.load(folder, device=GPU)


def test_a_worker_that_was_given_a_gpu_and_finds_none_stops(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    monkeypatch.setattr(executors, "_MAX_FAILED_STARTS", 1)
    with pytest.raises(mp.MechprobeError, match="was allocated a GPU, and torch finds none"):
        mp.run_study(tiny.study(folder), tmp_path / "run", workers=1, progress=False)


@only_pretend
@pytest.mark.parametrize("kind", ["half", "float32", "mixed types", "adapter"])
def test_the_peak_while_loading_is_foreseen(larger, tmp_path, kind, tensor_cores):
    name, adapter = larger, None
    if kind == "mixed types":
        mixed = tiny.oracle(larger).bfloat16()
        mixed.model.layers[0].float()
        mixed.save_pretrained(name := tmp_path)
        tiny.tokenizer().save_pretrained(tmp_path)
    elif kind == "adapter":
        import peft

        config = peft.LoraConfig(r=2, target_modules=["up_proj", "q_proj"])
        peft.get_peft_model(tiny.oracle(larger), config).save_pretrained(adapter := tmp_path)
    footprint = Footprint(Checkpoint.open(name, adapter=adapter), half=kind != "float32")
    with peak_above_start() as peak:
        start, model = held(), mp.load(name, adapter=adapter, weights="float32" if kind == "float32" else "half")
        assert held() - start == pytest.approx(footprint.weight_bytes, rel=0.02), model
        assert peak() == pytest.approx(footprint.loading_bytes(GPU), rel=0.1)


@only_pretend
@pytest.mark.parametrize(("pass_size", "length"), [(512, 100), (1024, 700)])
def test_the_memory_of_reading_and_sampling_is_foreseen(larger, pass_size, length, tensor_cores):
    model = mp.load(larger, weights="half")
    shape = model.engine.shape
    model.engine.configure(pass_size=pass_size)
    answers = [tokens(32, seed) for seed in range(pass_size // 8)]
    with peak_above_start() as peak:
        model.read([tokens(length)], {"scores": mp.LogProb([answers])})
        # The estimate includes the terms of a float32 weight, which half weights do not need.
        assert 0.6 < peak() / shape.estimate_read_bytes(GPU, pass_size, length + 32) < 1.1
    with peak_above_start() as peak:
        model.generate([tokens(length // 5, seed) for seed in range(16)], samples=pass_size // 128, max_tokens=12)
        assert peak() == pytest.approx(
            shape.estimate_sampling_bytes(16, length // 5, pass_size // 128, 12, pass_size), rel=0.1
        )


@only_pretend
def test_batches_follow_the_free_memory_without_running_out(larger, caplog):
    model, prompts = mp.load(larger, weights="half"), [tokens(60, seed) for seed in range(24)]
    readouts = {"odds": mp.LogOdds([[7]] * 24, [[8]] * 24)}

    def measure():
        swept = mp.patch(model, prompts, prompts[::-1], readouts, by="layer", layers=[14])
        return (
            model.read(prompts, readouts)["odds"],
            swept["odds"],
            model.generate(prompts, samples=2, max_tokens=3).ids,
        )

    with peak_above_start() as peak:
        roomy = measure()
        pretend.state.capacity = held() + peak() // 3
    torch.testing.assert_close(measure(), roomy, atol=1e-4, rtol=0)
    assert "Out of memory" not in caplog.text


@only_pretend
def test_only_a_remedy_that_works_is_suggested(larger):
    half = Footprint(Checkpoint.open(larger), half=True).loading_bytes(GPU)
    for share, given, remedy, fix in (
        (1.1, {"weights": "float32"}, "memory, set weights to 'half', or take", {"weights": "half"}),
        (0.85, {}, "memory, spread it over the GPUs with device_map 'auto', or take", {"device_map": "auto"}),
        (0.4, {}, "memory, or take", None),
        (0.4, {"device_map": "auto"}, "the 2 GPUs have .* memory, or take", None),
    ):
        pretend.state.capacity = max(held(0), held(1)) + int(share * half)
        with pytest.raises(TooLargeError, match=remedy):
            mp.load(larger, **given)
        if fix:
            assert mp.load(larger, **fix).read([tokens(40)], {"x": mp.Activations()}).path == "packed"


def test_the_gpu_benchmark_at_toy_size(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    importlib.import_module("gpu").main(["--toy", "--repeats", "1"])
    table = capsys.readouterr().out
    assert all(name in table for name in ("two bfloat16 terms", "Hand-written", "`generate`", "autograd", "A study"))
