# %% [markdown]
# # Steering along the alignment vector
# A direction that separates two personas need not cause their behaviour. Adding it is the test.

# %%
import mechprobe as mp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRESET = "smoke"  # "quick" or "paper" for numbers worth reading

model = mp.load(MODEL)
run = mp.run_study(mp.Study.load(model=MODEL, preset=PRESET))

# %% [markdown]
# ## Which layer, and how much?
# The choice is made on fit questions, beside random directions of the same norm, and reported on test questions.

# %%
sweep = mp.steering_sweep(
    model,
    run.direction,
    fit=run.examples("fit"),
    test=run.examples("test"),
    layers=range(1, model.n_layers, 5),
    strengths=[-2, 2],
)
print(sweep)
sweep.heatmap().show()

# %% [markdown]
# ## What the model then says

# %%
chat = run.examples("test")[0][0]
print(chat[-1]["content"])
for strength in (-sweep.strength, 0, sweep.strength):
    with model.steer(run.direction, layers=sweep.layer, strength=strength):
        print(f"{strength:+g}:", model.generate(chat, max_tokens=30, temperature=0)[0][0])
