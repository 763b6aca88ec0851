"""Every public call on one architecture, against plain hooks. Run as a script, it writes the reference's table.

python tests/architecture_checks.py [NAME...]
"""

import sys
import tempfile
import traceback
import warnings
from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple

import architectures
import tiny
import torch
import transformers
from hook_reference import HookReference

import mechprobe as mp

SOURCE, TARGET = tiny.tokens(2) + tiny.tokens(7, 1), tiny.tokens(9)
PROMPTS = [tiny.tokens(60) + tiny.tokens(5, 1), tiny.tokens(60) + tiny.tokens(9, 2), tiny.tokens(3)]
ODDS = {"odds": mp.LogOdds([[7]], [[8]])}
POST_NORM_MODELS = ("openai-gpt", "opt, post-norm and projection")  # whose residual stream is normalised after each sum


def assert_close(actual, expected):
    expected = torch.as_tensor(expected).detach().float()
    assert expected.isfinite().all()
    torch.testing.assert_close(actual.float(), expected, atol=1e-4 * max(1, expected.abs().max().item() / 10), rtol=0)


def compute_odds(reference, hooks=(), tokens=TARGET):
    log_probs = reference.compute_log_probs(tokens, hooks)
    return log_probs[-1, 7] - log_probs[-1, 8]


def replace_head(values, head):
    return lambda x: torch.where(torch.arange(x.shape[1])[:, None] == head, values, x)


def get_direction(model):
    return mp.Direction(torch.randn(model.n_layers, model.d_model, generator=torch.Generator().manual_seed(0)))


def check_read(model, reference):
    answers = [[tiny.tokens(4, 3), [9]]] * len(PROMPTS)
    for path in ("auto", "plain"):
        out = model.read(PROMPTS, {"scores": mp.LogProb(answers, reduce="sum")}, path=path)
        assert_close(
            out["scores"], [[reference.score_answer(prompt, answer) for answer in answers[0]] for prompt in PROMPTS]
        )


def check_generate(model, reference):
    for prompt, (ids,) in zip(PROMPTS, model.generate(PROMPTS, max_tokens=4, temperature=0).ids, strict=True):
        log_probs = reference.compute_log_probs(prompt + ids)[len(prompt) - 1 :]
        assert ids == log_probs.argmax(-1).tolist()[: len(ids)] and (len(ids) == 4 or log_probs[-1].argmax() < 5)


def check_residuals(model, reference):
    actual, layers = model.read([TARGET], {"x": mp.Activations()})["x"][0], range(model.n_layers)
    expected = torch.stack([reference.read_site(TARGET, "resid_post", layer)[-1] for layer in layers])
    assert_close(actual, expected)
    vectors = mp.contrast(model, [SOURCE], [TARGET]).vectors
    assert_close(vectors[1], reference.read_site(SOURCE, "resid_post", 1)[-1] - expected[1])


def check_cache(model, reference):
    direction = get_direction(model)
    expected = model.read([TARGET], {"x": mp.Projection(direction)})["x"]  # check_residuals compares reads
    assert_close(direction.project(model.cache(TARGET)), expected)


def check_patch(model, reference):
    sweep = mp.patch(model, [SOURCE], [TARGET], ODDS, by="layer", at=[3, 5])
    for layer in range(model.n_layers):
        is_patched = torch.isin(torch.arange(len(TARGET)), torch.tensor([3, 5]))[:, None]
        patch = partial(torch.where, is_patched, reference.read_site(SOURCE, "resid_pre", layer))
        assert_close(sweep["odds"][0, layer], compute_odds(reference, [("resid_pre", layer, patch)]))


def check_steer(model, reference):
    direction = get_direction(model)
    hooks = [("resid_post", 1, lambda x: x + 0.5 * direction.vectors[1])]
    with model.steer(direction, layers=1, strength=0.5):
        assert_close(model.read([TARGET], ODDS)["odds"][0], compute_odds(reference, hooks))
        ((ids,),) = model.generate([TARGET], max_tokens=3, temperature=0).ids
    assert ids == reference.compute_log_probs(TARGET + ids, hooks)[len(TARGET) - 1 : -1].argmax(-1).tolist()


def check_block_sites(model, reference, name=""):
    """A shift of what attention or the MLP writes equals the same shift of the residual stream after it."""
    layer, shift = model.layers("attn_out", None)[-1], get_direction(model).vectors[0]

    def read_shifted(site):
        with model.edit(lambda x, _: x + shift, site=site, layers=layer):
            return model.read([TARGET], ODDS)["odds"][0]

    if name not in POST_NORM_MODELS:
        scale = getattr(reference.blocks[layer], "layer_scalar", 1.0)
        if not getattr(reference.config, "hidden_size_per_layer_input", 0):
            hooks = [("resid_post", layer, lambda x: x + scale * shift)]
            assert_close(read_shifted("mlp_out"), compute_odds(reference, hooks))
        assert_close(read_shifted("resid_mid"), read_shifted("attn_out"))


def check_heads(model, reference):
    layers = model.layers("head", None)
    states = model.read([TARGET], {"z": mp.Activations(site="head")})["z"][0]
    patched = mp.patch(model, [SOURCE], [TARGET], ODDS, site="head", by="layer", heads=[1])["odds"][0]
    ablated = mp.ablate(model, [TARGET], ODDS, heads=[2], at="last", to="mean")["odds"][0]
    for index, layer in enumerate(layers):
        expected = reference.read_site(TARGET, "head", layer)[-1]
        assert_close(states[index, : expected.shape[0], : expected.shape[1]], expected)
        patch = replace_head(reference.read_site(SOURCE, "head", layer), 1)
        assert_close(patched[index, 0], compute_odds(reference, [("head", layer, patch)]))
        assert_close(ablated[index, 0], compute_odds(reference))  # the mean of one token is that token


def check_head_inputs(model, reference):
    for site in "qkv":
        layer = model.layers(site, None)[0]
        states = model.read([TARGET], {"x": mp.Activations(site=site, layers=layer)})["x"][0, 0]
        patched = mp.patch(model, [SOURCE], [TARGET], ODDS, site=site, by="layer", layers=layer, heads=0)["odds"]
        if reference.find_projection(site, layer) is None or hasattr(reference.config, "kv_lora_rank"):
            assert len(states) in (1, 2, 4) and patched.isfinite().all()  # a fused or latent projection
            continue
        assert_close(states, reference.read_site(TARGET, site, layer)[-1])
        patch = replace_head(reference.read_site(SOURCE, site, layer), 0)
        assert_close(patched.flatten()[0], compute_odds(reference, [(site, layer, patch)]))


def check_patch_path(model, reference):
    layers = model.layers("head", None)
    outputs = {layer: reference.read_site(TARGET, "head", layer) for layer in layers}
    held = [("head", layer, lambda x, z=z: z) for layer, z in outputs.items()]
    held.append(("head", layers[0], replace_head(reference.read_site(SOURCE, "head", layers[0]), 1)))
    sweep = partial(mp.patch_path, model, [SOURCE], [TARGET], ODDS, heads=[(layers[0], 1)])
    assert_close(sweep()["odds"].flatten()[0], compute_odds(reference, held))
    if len(layers) > 1 and reference.find_projection("q", layers[-1]) and not hasattr(reference.config, "kv_lora_rank"):
        receive = replace_head(reference.read_site(TARGET, "q", layers[-1], held), 2)
        actual = sweep(to={"q": [(layers[-1], 2)]})["odds"].flatten()[0]
        assert_close(actual, compute_odds(reference, [("q", layers[-1], receive)]))


def check_attribute(model, reference):
    estimate = mp.attribute(model, [SOURCE], [TARGET], ODDS["odds"], by="layer", layers=1, top=1).estimate
    change = reference.read_site(SOURCE, "resid_pre", 1) - reference.read_site(TARGET, "resid_pre", 1)
    step = torch.zeros((), requires_grad=True)
    with torch.enable_grad():
        (expected,) = torch.autograd.grad(
            compute_odds(reference, [("resid_pre", 1, lambda x: x + step * change)]), step
        )
    assert_close(estimate[0, 0], expected)


def check_decompose(model, reference):
    direction, last = get_direction(model), model.n_layers - 1
    parts = mp.decompose(model, [TARGET], direction)
    assert_close(parts.values.sum(), reference.read_site(TARGET, "resid_post", last)[-1] @ direction.units[last])
    assert_close(mp.decompose(model, [TARGET], ODDS["odds"]).values.sum(), compute_odds(reference))


def check_lens(model, reference):
    log_probs = reference.compute_log_probs(TARGET)[-1]
    assert_close(model.read([TARGET], {"x": mp.LogitLens([7, 8])})["x"][0, -1], log_probs[[7, 8]])
    assert_close(mp.top_tokens(model, [TARGET], k=2).values[0, -1], log_probs.topk(2).values)


def check_attention(model, reference):
    layers = model.layers("head", None)
    weights = model.read([TARGET], {"x": mp.AttentionWeights(layers=layers)})["x"][0]
    reference.model.set_attn_implementation("eager")
    patterns = reference.model(torch.tensor([TARGET]), output_attentions=True, use_cache=False).attentions
    assert_close(weights, torch.cat([pattern for pattern in patterns if pattern is not None])[:, :, -1])
    with model.edit(lambda x, layer: x / 2, site="pattern", layers=layers[0]):
        assert_close(
            model.read([TARGET], ODDS)["odds"][0], compute_odds(reference, [("head", layers[0], lambda x: x / 2)])
        )


def check_source_spans(model, reference):
    split, whole = (mp.decompose(model, [TARGET], get_direction(model), source_spans=own) for own in ([1, 2], None))
    assert_close(split.values.sum(), whole.total[0])


def check_neurons(model, reference):
    by_neuron, whole = (
        mp.attribute(model, [SOURCE], [TARGET], ODDS["odds"], site=site, by="layer", top=1).estimate
        for site in ("neuron", "mlp.hook_post")
    )
    assert_close(by_neuron.nansum(-1), whole)


def check_export(model, reference):
    with tempfile.TemporaryDirectory() as directory:
        mp.export_ablated_model(model, direction := get_direction(model), layer=0, output_directory=directory)
        exported = HookReference(tiny.oracle(directory))
        with model.steer(direction.select_layer(0), layers="all", mode="ablate", site="all", at=["all", 0]):
            assert_close(model.read([TARGET], ODDS)["odds"][0], compute_odds(exported))


CHECKS = {
    "read": check_read,
    "generate": check_generate,
    "residuals": check_residuals,
    "cache": check_cache,
    "patch": check_patch,
    "steer": check_steer,
    "block sites": check_block_sites,
    "heads": check_heads,
    "q, k, v": check_head_inputs,
    "patch_path": check_patch_path,
    "attribute": check_attribute,
    "decompose": check_decompose,
    "lens": check_lens,
    "attention": check_attention,
    "source spans": check_source_spans,
    "neurons": check_neurons,
    "export": check_export,
}


class Outcome(NamedTuple):
    path: str  # of reads; empty if loading was refused or failed
    refused: dict[str, str]  # the message of each call that raised MechprobeError
    wrong: dict[str, str]  # the traceback of each call that raised anything else

    @property
    def status(self):
        return "wrong" if self.wrong else "right" if self.path else "refused"


def check_model(load, transformers_model, name=""):
    """Run all checks on the model that `load` returns."""
    outcome, models = Outcome("", {}, {}), []

    def record_outcome(check_name, check):
        try:
            check()
        except mp.MechprobeError as error:
            outcome.refused[check_name] = str(error)
        except Exception:
            outcome.wrong[check_name] = traceback.format_exc(limit=-3)

    record_outcome("load", lambda: models.append(load()))
    if not models:
        return outcome
    with torch.no_grad():
        for check_name, check in (CHECKS | {"block sites": partial(check_block_sites, name=name)}).items():
            record_outcome(check_name, lambda check=check: check(models[0], HookReference(transformers_model)))
    return outcome._replace(path=models[0].path())


def check_architecture(name, directory):
    """Save a tiny model of that name in `directory`, load it from there and run all checks."""
    model = architectures.build_model(name)
    with torch.no_grad():
        model(input_ids=torch.tensor([PROMPTS[0]]), use_cache=False)  # raises if the shrunken config is inconsistent
    model.save_pretrained(directory)
    tiny.tokenizer().save_pretrained(directory)
    return check_model(partial(mp.load, directory), model, name)


def format_table(outcomes, unbuilt):
    def join_names(names):
        return "; ".join(f"`{name}`" for name in names)

    groups = {}
    for name, outcome in outcomes.items():
        if outcome.status != "refused":
            groups.setdefault((outcome.path, ", ".join(outcome.refused), ", ".join(outcome.wrong)), []).append(name)
    counts = Counter(outcome.status for outcome in outcomes.values())
    lines = [
        f"With transformers {transformers.__version__}, {counts['right']} configurations are right, "
        f"{counts['refused']} are refused on loading and {counts['wrong']} are wrong.\n",
        "| Model types | Path | Checks that are refused |\n|---|---|---|",
    ]
    for (path, refused, wrong), names in sorted(groups.items(), key=lambda item: (item[0][0] != "packed", item[0])):
        lines.append(f"| {join_names(names)} | {path} | {refused or 'none'}{f'; WRONG: {wrong}' if wrong else ''} |")
    lines.append(f"\nRefused on loading: {join_names(n for n in outcomes if outcomes[n].status == 'refused')}.")
    lines.append(f"\nNot checked, since no tiny model could be built: {join_names(unbuilt)}.")
    return "\n".join(lines)


def main(names):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    outcomes, unbuilt = {}, []
    for name in names or architectures.ALL_NAMES:
        with tempfile.TemporaryDirectory() as directory, mp.quiet():
            try:
                outcomes[name] = outcome = check_architecture(name, directory)
            except Exception as error:
                unbuilt.append(name)
                print(f"{name}: not built: {error!r:.150}", file=sys.stderr)
                continue
        print(f"{name}: {outcome.status} {outcome.path}", file=sys.stderr)
        for check_name, message in (outcome.refused | outcome.wrong).items():
            print(f"    {check_name}: {message.replace(directory, name)}", file=sys.stderr)
    table = format_table(outcomes, unbuilt)
    if names:
        return print(table)
    page = Path(__file__).parents[1] / "docs" / "reference" / "architectures.md"
    page.write_text(f"{page.read_text().partition('## Results')[0]}## Results\n\n{table}\n")


if __name__ == "__main__":
    main(sys.argv[1:])
