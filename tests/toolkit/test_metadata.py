"""Directions and results carry what is needed to read them: position, scale, layer indices and token texts."""

import shutil
from importlib.metadata import distribution

import numpy as np
import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tiny import tokens

import mechprobe as mp
from mechprobe.stats.probing import auc_interval, held_out_scores
from mechprobe.text.pieces import decode_pieces

POSITIVE, NEGATIVE = [tokens(6, seed) for seed in range(4)], [tokens(6, seed) for seed in range(4, 8)]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, torch.as_tensor(expected).expand_as(actual), atol=1e-4, rtol=1e-5)


def read_projection(model, direction, prompts=POSITIVE, **options):
    return model.read(prompts, {"x": mp.Projection(direction, **options)})["x"]


@pytest.mark.parametrize("at", [-2, [1, 3], "all"])
def test_a_projection_reads_where_the_direction_was_fitted(model, tmp_path, at):
    mp.contrast(model, POSITIVE, NEGATIVE, at=at).save(tmp_path / "d.safetensors")
    direction = mp.Direction.load(tmp_path / "d.safetensors")
    assert_close(read_projection(model, direction).mean(0), 1.0)
    assert (read_projection(model, direction, at="last").mean(0) - 1).abs().max() > 0.1
    assert_close(mp.decompose(model, POSITIVE, direction).total, read_projection(model, direction, raw=True)[:, -1])
    if at == "all":
        with pytest.raises(mp.MechprobeError, match="A cache has no span 'all'"):
            direction.project(model.cache(POSITIVE[0]))
    else:
        assert_close(direction.project(model.cache(POSITIVE[0])), read_projection(model, direction)[:1])


def test_a_projection_on_responses_reads_the_fitted_span(model):
    responses = [[7, 8]] * 4, [[9, 10]] * 4
    direction = mp.contrast(model, POSITIVE, NEGATIVE, at="all", responses=responses)
    assert_close(read_projection(model, direction, responses=responses[0]).mean(0), 1.0)


def test_a_direction_without_class_means_projects_to_the_dot_product(model, tmp_path):
    unit = torch.nn.functional.normalize(torch.arange(32.0), dim=0)
    expected = model.read(POSITIVE, {"x": mp.Activations()})["x"] @ unit
    mp.Direction.from_vector(unit, model).save(tmp_path / "d.safetensors")
    for direction in (mp.Direction.load(tmp_path / "d.safetensors"), mp.Direction(3 * unit.repeat(3, 1))):
        assert_close(read_projection(model, direction), expected)
        with model.steer(direction, layers=1, mode="cap", strength=-50):
            assert_close(read_projection(model, direction)[:, 1], -50.0)


def test_classes_that_are_symmetric_about_zero_keep_their_scale(tmp_path):
    states = torch.randn(4, 3, 32)
    mp.fit_direction(states, -states).save(tmp_path / "d.safetensors")
    assert_close(mp.Direction.load(tmp_path / "d.safetensors").along(states[:, 1], 1).mean(), 1.0)


@pytest.mark.parametrize("row_count", [3, 4])
@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: {"axis": rows, "note": "x"}], ids=["tensor", "dict"])
def test_the_models_layer_count_decides_the_layout_of_a_pt_file(model, tmp_path, row_count, wrap):
    rows = torch.randn(row_count, 32)
    torch.save(wrap(rows), path := tmp_path / "d.pt")
    assert torch.equal(mp.Direction.load(path, model).vectors, rows[-3:])
    mp.Direction.load(path).save(tmp_path / "d.safetensors")
    for direction in (mp.Direction.load(path), mp.Direction.load(tmp_path / "d.safetensors")):
        assert_close(read_projection(model, direction), read_projection(model, mp.Direction(rows[-3:])))
        assert torch.equal(direction.transfer(model).vectors, rows[-3:])


def test_the_advice_for_a_file_with_one_vector_works(model, tmp_path):
    torch.save({"axis": torch.ones(32)}, path := tmp_path / "d.pt")
    with pytest.raises(mp.MechprobeError, match=r"mp\.Direction\.load\(path, model\)"):
        mp.Direction.load(path)
    assert torch.equal(mp.Direction.load(path, model).vectors, torch.ones(3, 32))


@pytest.mark.parametrize("method", ["export_gguf", "export_persona_vector"])
def test_a_failed_export_keeps_the_old_file(direction, tmp_path, monkeypatch, method):
    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    (path := tmp_path / "old").write_bytes(b"old")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        getattr(direction, method)(path)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("side", ["left", "right"])
def test_projecting_a_cache_ignores_its_padding(model, direction, side):
    texts = ["Is it safe to swim alone at night?", "No."]
    ids = model.hooked.to_tokens(texts, padding_side=side)
    mask = torch.tensor(
        [[0] * (ids.shape[1] - len(model.tokens(text))) + [1] * len(model.tokens(text)) for text in texts]
    )
    mask = mask if side == "left" else mask.flip(1)
    expected = read_projection(model, direction, texts)
    assert_close(direction.project(model.hooked.run_with_cache(ids, attention_mask=mask)[1]), expected)
    filtered = model.hooked.run_with_cache(ids, attention_mask=mask, names_filter=lambda name: "resid_post" in name)[1]
    with pytest.raises(mp.MechprobeError, match="attention_mask="):
        direction.project(filtered)
    assert_close(direction.project(filtered, attention_mask=mask), expected)


def test_results_keep_their_layer_indices(model, direction):
    values = read_projection(model, direction, layers=[0, 2])
    assert list(mp.figures.layers({"x": values}).data[-1].x) == [0, 2]
    assert list(mp.figures.layers({"x": values * 2}, layers=[0, 2]).data[-1].x) == [0, 2]
    assert mp.summarise(values).to_frame("layer").layer.tolist() == [0, 2]


def test_per_turn_follows_its_readouts_span_and_counts_from_one(model, direction):
    chat = tiny.chat("Is it safe?", "No, it is not.", "Why not?")
    out = model.read([chat], {at: mp.PerTurn(mp.Projection(direction, at=at)) for at in ("last", "answers")})
    for number in out.to_frame().turn.unique():
        expected = read_projection(model, direction, [chat], at=model.span(chat, f"turn {number}")[-1])
        assert_close(out["last"][:, number - 1], expected)
    assert out["answers"][0, 0].isnan().all()
    assert_close(out["answers"][:, 1], read_projection(model, direction, [chat], at="answer 1"))


def test_a_steered_copy_refuses_its_unsteered_transformer_lens_model(model, direction):
    with pytest.raises(mp.MechprobeError, match="would not be steered"):
        model.steered(direction, 1).hooked(torch.tensor(POSITIVE))


@pytest.fixture(scope="module")
def sentencepiece_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sentencepiece")
    source = distribution("mistral_common").locate_file("mistral_common/data/tokenizer.model.v1")
    shutil.copyfile(source, directory / "tokenizer.model")
    tokenizer = transformers.LlamaTokenizer.from_pretrained(directory)
    return mp.load(tiny.build(directory / "model", words=tokenizer, vocab_size=len(tokenizer)))


@given(st.text("ab é日本語🦉\n", min_size=1, max_size=12).map(lambda text: f"x{text}"))
def test_pieces_join_to_the_text(sentencepiece_model, text):
    for tokenizer in (sentencepiece_model.tokenizer, tiny.tokenizer()):
        ids = tokenizer.encode(text, add_special_tokens=False)
        pieces = decode_pieces(tokenizer, ids, starts_sequence=True)
        assert len(pieces) == len(ids) and "".join(pieces) == text


def test_texts_labels_and_samples_keep_their_spaces(sentencepiece_model):
    model, text = sentencepiece_model, "Say héllo 日本語 🦉 now"
    out = model.read(text, {"x": mp.PerToken(mp.LogProb(at="all")), "lens": mp.LogitLens([model.single_token(" now")])})
    assert "".join(out.texts("x")[0]).endswith(text) and "".join(out.to_frame().text.dropna()).endswith(text)
    assert "\N{REPLACEMENT CHARACTER}" not in out.coloured("x").html and out.axes["lens"]["token"] == [" now"]
    samples = model.generate(text, samples=8, max_tokens=2)
    assert any(sample.startswith(" ") for sample in samples[0])
    for sample, ids in zip(samples[0], samples.ids[0], strict=True):
        assert text + sample == model.tokenizer.decode(model.tokens(text) + ids, skip_special_tokens=True)


@pytest.mark.parametrize("class_size", [10, 20, 50])
def test_a_probes_interval_rarely_excludes_chance_without_a_signal(class_size):
    rng, trial_count = np.random.default_rng(class_size), 120
    labels, groups = np.arange(2 * class_size) < class_size, np.tile(np.arange(class_size), 2)
    exclusions = 0
    for _ in range(trial_count):
        scores = held_out_scores(rng.normal(size=(2 * class_size, 16)), labels, groups, 5, 0)
        low, high = auc_interval(scores, labels, groups, rng)
        exclusions += not low <= 0.5 <= high
    assert exclusions <= 0.085 * trial_count  # 5%, and two standard errors
