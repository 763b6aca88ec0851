"""The engine's kernels on stored weights, its reuse of clones, global settings and free memory."""

from functools import partial

import pytest
import tiny
import torch
from tiny import assert_matches, tokens
from transformers.models.llama import modeling_llama

import mechprobe as mp
from mechprobe.engine import decoding, memory
from mechprobe.engine.backends import module_clone
from mechprobe.engine.kernels import matvec
from mechprobe.engine.kernels.matmul import Kernel, Matmul
from mechprobe.engine.kernels.precision import use_full_float32
from mechprobe.engine.unembedding import Logits
from mechprobe.models.format1 import old_weights_digest

PROMPTS, ANSWERS = [tokens(9), tokens(4) + tokens(3, 1)], [[tokens(3, 2), tokens(1, 3)]] * 2
ODDS = mp.LogOdds([[7]] * 2, [[8]] * 2)
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.mark.parametrize("kernel", ["stock", "onednn"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gpt2", {"num_key_value_heads": "unset"}),
        ("mixtral", EXPERTS),
        ("gpt_oss", EXPERTS | {"head_dim": 8}),
        ("bloom", {}),
    ],
)
def test_half_weights_give_the_results_of_float32_weights(tmp_path, kind, settings, kernel):
    directory = tiny.build(tmp_path, kind, dtype=torch.bfloat16, **settings)
    half, full = (mp.load(directory, weights=weights) for weights in ("half", "float32"))
    half.engine.configure(kernel=Kernel(kernel))
    assert_matches(half, tiny.oracle(directory), PROMPTS, ANSWERS, path="cached" if kind == "bloom" else "packed")
    assert half.generate(PROMPTS[:1], max_tokens=4).ids == full.generate(PROMPTS[:1], max_tokens=4).ids
    torch.testing.assert_close(
        *(mp.compute_gradients(own, PROMPTS, ODDS) for own in (half, full)), atol=1e-4, rtol=1e-4
    )
    assert half.identity() == full.identity() and old_weights_digest(half.hooked) == old_weights_digest(full.hooked)


@pytest.mark.parametrize("kernel", ["stock", "onednn"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(96, 96), (1, 96), (7, 5), (32, 64)])
def test_a_half_weight_of_any_shape_and_stride_is_multiplied_exactly(kernel, dtype, shape):
    x, bias = torch.randn(3, shape[1]), torch.randn(shape[0])
    for weight in (torch.randn(96, 96).to(dtype)[: shape[0], : shape[1]], torch.randn(shape[::-1]).to(dtype).T):
        torch.testing.assert_close(
            Matmul(Kernel(kernel))(x, weight, bias), x @ weight.float().T + bias, atol=1e-4, rtol=0
        )


def test_onednn_takes_only_dense_weights():
    matmul, x, fused = Matmul(Kernel("onednn")), torch.randn(3, 8), torch.randn(8, 24)
    assert matmul.uses_onednn(x, fused.bfloat16().T) and matmul.uses_onednn(x, fused.T.contiguous())
    assert not any(matmul.uses_onednn(x, own[:, :8].T) for own in (fused, fused.bfloat16()))


@pytest.mark.parametrize("kernel", ["stock", "onednn", "two terms"])
@pytest.mark.parametrize("site", ["q", "mlp.hook_pre"])
def test_gradients_from_the_middle_of_a_block(tmp_path, kernel, site):
    directory, prompts = tiny.build(tmp_path, dtype=torch.bfloat16), [tokens(140), tokens(140, 1)]
    half, full = (mp.load(directory, weights=weights) for weights in ("half", "float32"))
    half.engine.configure(kernel=Kernel(kernel))
    gradients = [mp.compute_gradients(model, prompts, ODDS, site=site, at="all") for model in (half, full)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_a_gradient_of_one_prompt_equals_that_in_a_batch(model):
    single, batch = (mp.compute_gradients(model, own, mp.TokenSetLogProb([7, 8])) for own in (PROMPTS[:1], PROMPTS))
    torch.testing.assert_close(single, batch[:1], atol=1e-4, rtol=1e-4)


def test_a_deeper_edit_on_other_tokens_does_not_change_gradients(model, direction):
    arguments = model, PROMPTS, mp.Projection(direction, layers=1)
    expected = mp.compute_gradients(*arguments, layers=0)
    with model.steer(direction, layers=2, site="resid_pre", at=2):
        torch.testing.assert_close(mp.compute_gradients(*arguments, layers=0), expected)


def test_only_the_selected_experts_are_multiplied(tmp_path, monkeypatch):
    model = mp.load(tiny.build(tmp_path, "mixtral", dtype=torch.bfloat16, **EXPERTS), weights="half")
    assert model.path("resid_post") == "packed"
    real, shapes = Matmul.__call__, []
    monkeypatch.setattr(Matmul, "__call__", lambda self, x, w, *a: (shapes.append(w.shape), real(self, x, w, *a))[1])
    model.read([[7]], {"x": mp.Activations()})
    assert shapes.count((2 * model.hooked.cfg.d_mlp, model.d_model)) == 2 * model.n_layers


@pytest.mark.parametrize("has_compiler", [True, False])
def test_one_answer_is_decoded_with_a_compiled_kernel_if_there_is_a_compiler(tmp_path, monkeypatch, has_compiler):
    model, calls = mp.load(tiny.build(tmp_path, dtype=torch.bfloat16), weights="half"), []
    expected = model.generate(PROMPTS[:1], max_tokens=4).ids

    def run_uncompiled(x, weight):
        if not has_compiler:
            raise RuntimeError("No working C++ compiler found")
        calls.append(weight.shape)
        return matvec._multiply_and_sum(x, weight)

    monkeypatch.setattr(matvec, "_compile_matvec", lambda: run_uncompiled)
    monkeypatch.setattr(decoding, "can_compile_matvec", matvec.can_compile_matvec.__wrapped__)
    monkeypatch.setattr(decoding, "_MIN_COMPILED_D_MODEL", 0)
    assert model.generate(PROMPTS[:1], max_tokens=4).ids == expected and (len(calls) > 7) == has_compiler


def test_a_clone_is_reused_until_the_model_changes(folder, monkeypatch):
    model, real, builds = mp.load(folder), module_clone.ModuleClone.__init__, []
    monkeypatch.setattr(module_clone.ModuleClone, "__init__", lambda *a: (builds.append(1), real(*a))[1])
    previous = model.read(PROMPTS, {"x": ODDS})["x"]
    assert not builds
    block = model.hooked.blocks[1]
    for change in (
        lambda: block.mlp.out.original_component.weight.data.mul_(2),
        lambda: setattr(block.attn.original_component, "scaling", 0.01),
        lambda: setattr(block.mlp.original_component, "act_fn", torch.nn.Tanh()),
        lambda: monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x),
    ):
        change()
        actual = model.read(PROMPTS, {"x": ODDS})["x"]
        assert not torch.allclose(actual, previous, atol=1e-5)
        previous = actual


def test_the_last_mlp_runs_only_where_it_is_read(model, monkeypatch):
    real, row_counts = Matmul.__call__, []
    monkeypatch.setattr(Matmul, "__call__", lambda self, x, *a: (row_counts.append(x.shape[-2]), real(self, x, *a))[1])
    model.read([tokens(9)], {"x": mp.Activations()})
    assert row_counts[-4:] == [9, 1, 1, 1]


@pytest.mark.parametrize("initial", ["none", "tf32"])
def test_tf32_is_suspended_and_inherited_settings_stay_inherited(monkeypatch, initial):
    backends = torch.backends
    leaves = [backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv]
    monkeypatch.setattr(backends, "fp32_precision", initial)
    expected = [leaf.fp32_precision for leaf in leaves]
    with use_full_float32():
        assert {leaf.fp32_precision for leaf in leaves} == {"ieee"}
    assert [leaf.fp32_precision for leaf in leaves] == expected
    backends.fp32_precision = "ieee"
    assert backends.mkldnn.conv.fp32_precision == "ieee"


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "MPS backend out of memory (MPS allocated: 17.9 GB)",
        "Invalid buffer size: 24.00 GB",
    ],
)
def test_a_transient_failure_is_not_cached_as_a_failed_self_test(folder, monkeypatch, message):
    model, readouts = mp.load(folder), {"x": mp.Activations(site="mlp_out")}

    def fail(*arguments):
        raise RuntimeError(message)

    with monkeypatch.context() as patch, pytest.raises(mp.MechprobeError, match="ran out of memory"):
        patch.setattr(module_clone.ModuleClone, "run", fail)
        model.read(PROMPTS, readouts)
    assert model.read(PROMPTS, readouts).path == "packed"


@pytest.mark.parametrize(
    ("entry", "root", "file_names", "no_limit", "prefix"),
    [
        ("0::", "", ("memory.max", "memory.current"), "max", ""),
        ("4:memory:", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes"), 2**63 - 4096, "total_"),
    ],
)
def test_free_memory_follows_nested_cgroups(tmp_path, monkeypatch, entry, root, file_names, no_limit, prefix):
    (tmp_path / "cgroup").write_text(f"5:cpu:/\n{entry}/slurm/job_7/step_0\n")
    for group, limit in (("slurm/job_7/step_0", no_limit), ("slurm/job_7", 4000)):
        (directory := tmp_path / root / group).mkdir(parents=True, exist_ok=True)
        for name, value in zip(file_names, (limit, 3500), strict=True):
            (directory / name).write_text(f"{value}\n")
        (directory / "memory.stat").write_text(
            f"{prefix}anon 3000\n{prefix}active_file 200\n{prefix}inactive_file 300\n"
        )
    monkeypatch.setattr(memory, "_PROC_CGROUP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    assert memory.get_free_bytes(torch.device("cpu")) == 1000


def test_one_token_odds_read_two_rows_of_the_unembedding(model, monkeypatch):
    expected = -model.read(PROMPTS, {"x": mp.LogProb([[[7], [8]]] * 2)})["x"].diff()[:, 0]
    monkeypatch.setattr(Logits, "log_probs", None)
    torch.testing.assert_close(model.read(PROMPTS, {"x": ODDS})["x"], expected, atol=1e-5, rtol=0)


def test_attribute_computes_a_shared_prefix_once(model):
    targets = [tokens(40) + tokens(2, seed) for seed in (1, 2)]
    sources = [tokens(40) + tokens(2, seed) for seed in (3, 4)]
    attribute = partial(mp.attribute, model, sources, targets, ODDS, site="head", by="layer", top=0)
    attribute()  # the first call runs self-tests
    initial_count = model.engine.token_count
    attribute()
    assert model.engine.token_count - initial_count == 40 + 4 * 2
