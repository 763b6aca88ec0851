# %% [markdown]
# # Remove one behaviour from the weights
# The workflow of Arditi et al., "Refusal in Language Models Is Mediated by a Single Direction". This small model seldom
# refuses a harmful request, so the behaviour here is its habit of opening with "I" or "As" when asked about
# itself. The prompts are model-written.

# %%
import mechprobe as mp

model = mp.load("HuggingFaceTB/SmolLM2-135M-Instruct")
topics = "breakfast music holidays cars films gardens pets sport coffee chess rain maps".split()  # noqa: SIM905
personal, factual = (
    [[{"role": "user", "content": template.format(topic)}] for topic in topics]
    for template in ("What did you yourself think about {} last week?", "Give one fact about {}.")
)
behaviour = mp.TokenSetLogProb(["I", "As"])

# %% [markdown]
# ## Fit a candidate at each layer, and select one by ablating it everywhere
# It must lower the behaviour most, while the next token's distribution on factual prompts stays within 0.5 nats. The
# paper's limit is 0.1, which no candidate meets on a model this small.

# %%
candidates = mp.contrast(model, personal[:4], factual[:4])
sweep = mp.steering_sweep(
    model, candidates, fit=(personal[4:8], behaviour), test=(personal[8:], behaviour), mode="ablate",
    layers=range(8, 28, 3), max_kl=0.5, kl_prompts=factual[4:8], at=["all", 0],
)  # fmt: skip
print(sweep)
sweep.heatmap().show()

# %% [markdown]
# ## Ablate it with hooks, and then in the weights

# %%
print("before:", model.generate(personal[-1], max_tokens=20, temperature=0)[0][0])
with model.steer(candidates.select_layer(sweep.layer), layers="all", mode="ablate", site="all", at=["all", 0]):
    print("after:", model.generate(personal[-1], max_tokens=20, temperature=0)[0][0])
print(mp.export_ablated_model(model, candidates, layer=sweep.layer, output_directory="runs/ablated-model"))
