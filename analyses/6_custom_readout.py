# %% [markdown]
# # A readout of your own, beside plain TransformerLens

# %%
import torch

import mechprobe as mp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

model = mp.load(MODEL)
prompts = ["The capital of France is", "The opposite of cold is", "Two plus two makes"]


# %% [markdown]
# ## Say where to look and what to keep
# Both are taken from the same packed pass, and nothing else is stored.


# %%
class ActiveNeurons(mp.Readout):
    site = "mlp.hook_post"

    def measure(self, x, layer):
        return (x.abs() > 0.5).float().mean(-1)


class Entropy(mp.Readout):
    site = "logits"

    def measure(self, x, layer):
        return torch.distributions.Categorical(logits=x).entropy()


out = model.read(prompts, {"active": ActiveNeurons(), "entropy": Entropy()})
print(out, out["entropy"], sep="\n")
mp.figures.layers({"active": out["active"]}, title="Active neurons at the last token", unit="share of neurons").show()

# %% [markdown]
# ## The same number from an ordinary cache

# %%
_, cache = model.hooked.run_with_cache(prompts[0])
print(out["active"][0, 1].item(), (cache["blocks.1.mlp.hook_post"][0, -1].abs() > 0.5).float().mean().item())

# %% [markdown]
# ## Your own hooks still act
# While any is attached, reads take the plain path, where a hook sees whole sequences as it expects.

# %%
with model.hooked.hooks([("blocks.1.hook_mlp_out", lambda x, hook: torch.zeros_like(x))]):
    ablated = model.read(prompts, {"entropy": Entropy()})
print(ablated, ablated["entropy"], sep="\n")
