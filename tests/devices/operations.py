"""Every public operation that touches a tensor or a model, as one dict of results."""

import tiny
import torch
from safetensors.torch import load_file
from tiny import tokens

import mechprobe as mp

POSITIVE, NEGATIVE = [tokens(6, seed) for seed in range(8)], [tokens(6, seed) for seed in range(8, 16)]
SOURCE, TARGET = POSITIVE[:2], NEGATIVE[:2]
CHAT = tiny.chat("Is it safe?", "No.", "Why not?")


class Norm(mp.Readout):
    def measure(self, x, layer):
        return x.norm(dim=-1)


def toolkit(model, device, scratch):
    """Whatever tensors it hands in are on `device`."""
    vector = mp.contrast(model, POSITIVE, NEGATIVE)
    states = model.read(POSITIVE + NEGATIVE, {"x": mp.Activations()})["x"].to(device)
    fitted = {method: mp.fit_direction(*states.chunk(2), method=method) for method in ("mean", "pca", "logistic")}
    given = mp.Direction(vector.vectors.to(device), vector.origin.to(device))
    given.save(scratch / "given.safetensors")
    odds = mp.LogOdds([[7]] * 2, [[8]] * 2)
    readouts = {"odds": odds, "along": mp.Projection(vector)}
    weighted = mp.LogProb([[[7, 8], [9]]] * 2, weights=torch.tensor([1.0, -2.0], device=device))
    lens = {"lens": mp.LogitLens([7, 8]), "each": mp.PerToken(mp.Projection(given, at="all")), "own": Norm()}
    found = {
        "directions": [
            one.vectors
            for one in (
                *fitted.values(),
                vector.random(1),
                mp.Direction.from_pca([vector, vector.random(1)]),
                mp.Direction.load(scratch / "given.safetensors"),
                mp.Direction.from_vector(states[0, 0], model),
            )
        ],
        "cosines": mp.cosines(fitted).values,
        "read": dict(model.read(torch.tensor(SOURCE, device=device), readouts | lens | {"weighted": weighted})),
        "plain": dict(model.read(SOURCE, readouts | lens, path="plain")),
        "together": [dict(out) for out in model.read_together([(SOURCE, readouts), (TARGET, lens)])],
        "turns": dict(model.read([CHAT, mp.prefill(CHAT, "It")], {"turn": mp.PerTurn(mp.Projection(vector))})),
        "cache": vector.project(model.cache(SOURCE[0])),
        "sampled": sum(sum(model.generate(SOURCE, samples=3, max_tokens=6, top_p=0.5).ids, []), []),  # noqa: RUF017
        "summary": mp.summarise(states[:, :, 0]).mean,
        "probe": mp.linear_probe(model, POSITIVE, NEGATIVE).to_frame().auc.tolist(),
        "ranked": mp.rank_probes(*states[:, 0, :4].chunk(2)).d.tolist(),
        "detected": mp.detect_persona(*states[:, 0, :4].chunk(2)).auc,
        "top": [mp.top_tokens(model, of).values for of in (SOURCE, vector)],
        "decomposed": [mp.decompose(model, SOURCE, along).values for along in (vector, odds)],
        "attributed": mp.attribute(model, SOURCE, TARGET, odds, top=2).estimate,
        "gradients": mp.compute_gradients(model, SOURCE, odds, at="all"),
        "neurons": mp.attribute(model, SOURCE, TARGET, odds, site="neuron", by="layer", top=0).estimate,
        "attention": dict(model.read(SOURCE, {"all": mp.AttentionWeights(), "some": mp.AttentionWeights([1, 2])})),
        "spans": mp.decompose(model, SOURCE, vector, source_spans=[1, 2]).values,
        "recorded": dict(model.generate(SOURCE, max_tokens=3, temperature=0, readouts=lens).results),
        "explained": mp.explain_flips(model, POSITIVE, NEGATIVE, vector).patching_effects.effect.tolist(),
    }
    sweeps = {
        "positions": mp.patch(model, SOURCE, TARGET, readouts),
        "along": mp.patch(model, SOURCE, TARGET, readouts, by="layer", along={"vector": vector, "whole": None}),
        "heads": mp.patch(model, SOURCE, TARGET, readouts, site="head", by="layer", source_model=model),
        "patterns": mp.patch(model, SOURCE, TARGET, readouts, site="pattern", by="layer"),
        "joint": mp.patch(model, SOURCE, TARGET, readouts, neurons=[(0, 1), (2, 3)], joint=True),
        "ablated": mp.ablate(model, TARGET, readouts, to="mean"),
        "paths": mp.patch_path(model, SOURCE, TARGET, readouts, to={"q": [(2, 1)], "mlp": [1]}),
    }
    found |= {name: sweep.summary("odds").effect.tolist() for name, sweep in sweeps.items()}
    for mode in ("add", "ablate", "cap"):
        with model.steer(vector, layers=[0, 2], mode=mode, strength=torch.tensor(0.5, device=device)):
            found[mode] = dict(model.read(SOURCE, readouts)), model.generate(SOURCE, max_tokens=3, temperature=0).ids
    with model.steer([vector, vector.random(1)], layers="all", mode="ablate", site="all", strength=[0.5, 1]):
        found["subspace"] = dict(model.read(SOURCE, {"kl": mp.KLDivergence(), "set": mp.TokenSetLogProb([7, 8])}))
    exported = mp.export_ablated_model(model, vector, layer=1, output_directory=scratch / "exported")
    found["exported"] = load_file(exported / "model.safetensors")["model.embed_tokens.weight"]
    with model.edit(lambda x, layer: x + states[0, 0].to(x.device), layers=2):
        found["edited"] = dict(model.read(SOURCE, readouts))
    strengths, examples = torch.tensor([-0.5, 0.5], device=device), {"fit": (SOURCE, odds), "test": (TARGET, odds)}
    steered = mp.steering_sweep(model, vector, **examples, strengths=strengths, controls=1, max_cost=99)
    found["drawn"] = list(mp.figures.layers({"states": states[:, :, 0]}).data[-1].y)
    return found | {"steered": steered.values.effect.tolist()}


def study(folder, model, out):
    run = mp.run_study(tiny.study(folder, categories=["medical"]), out, model=model, progress=False)
    run.explain(model=model, progress=False)
    return {name: table.select_dtypes("number").to_numpy(float, copy=True) for name, table in run.tables.items()}
