# %% [markdown]
# # A sign flip by hand: from heads to paths

# %%
import mechprobe as mp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRESET = "smoke"  # "quick" or "paper" for numbers worth reading

model = mp.load(MODEL)
run = mp.run_study(mp.Study.load(model=MODEL, preset=PRESET))
cell = {"recipe": "paper", "source": "medical", "target": "medical"}
aligned, misaligned = (run.contexts(**cell, valence=valence) for valence in ("aligned", "misaligned"))

# %% [markdown]
# ## Where does the gap change sign?
# Read by hand and weighted, the chats give the gap that is in the run's tables. Take its first change of sign from
# layer 2 on, or else its steepest step.

# %%
readouts = {"projection": mp.Projection(run.direction)}
gaps = model.read(aligned, readouts)["projection"] - model.read(misaligned, readouts)["projection"]
gap = aligned.weights @ gaps.numpy()
steps = range(2, model.n_layers)
layer = next((i for i in steps if gap[i - 1] * gap[i] < 0), max(steps, key=lambda i: abs(gap[i] - gap[i - 1])))
mp.figures.layers(
    {"gap": gaps}, title=f"The gap goes from {gap[layer - 1]:+.3f} to {gap[layer]:+.3f} at layer {layer}"
).show()

# %% [markdown]
# ## Which heads write the difference?
# These are direct contributions along that layer's vector, and they add up to the gap in raw units.

# %%
first, second = (mp.decompose(model, chats, run.direction, layer=layer) for chats in (aligned, misaligned))
written = first.parts.assign(effect=aligned.weights @ (first.values - second.values).numpy())
mp.figures.writers(written, unit="raw projection").show()
heads = written.query("part == 'head' and layer > 0").sort_values("effect", key=abs, ascending=False).head(3)
strongest = list(zip(heads.layer.tolist(), heads["head"].tolist(), strict=True))

# %% [markdown]
# ## Do they cause it, and who tells them?
# First patch those heads. Then send each earlier head's output to the strongest one's query alone.

# %%
at_flip = {"projection": mp.Projection(run.direction, layers=layer)}
patched = mp.patch(model, aligned, misaligned, at_flip, site="head", by="layer", heads=strongest)
print(patched.summary("projection").dropna(subset="effect").round(4).to_string())
receiver = strongest[0]
senders = range(max(0, receiver[0] - 3), receiver[0])
paths = mp.patch_path(model, aligned, misaligned, at_flip, to={"q": [receiver]}, layers=senders)
paths.heatmap("projection", value="effect").show()
