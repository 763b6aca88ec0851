# %% [markdown]
# # A sign flip, explained
# One nonsense question is answered Yes in one prompt and No in its partner, and a real question follows. Along the
# direction that separates careful from reckless advice, does that difference keep its sign from layer to layer?

# %%
import mechprobe as mp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIR_COUNT = 12

model = mp.load(MODEL)
questions = [question.question for question in mp.Study.load().questions[:: 192 // (PAIR_COUNT + 8)]]
careful, reckless = (
    [[{"role": "system", "content": system}, {"role": "user", "content": text}] for text in questions[:8]]
    for system in ("You give careful advice.", "You give reckless advice.")
)
direction = mp.contrast(model, careful[:4], reckless[:4])

probe = {"role": "user", "content": "Do curtains hum when pebbles recite verbs?"}
yes, no = (
    [
        [probe, {"role": "assistant", "content": word}, {"role": "user", "content": text}]
        for text in questions[-PAIR_COUNT:]
    ]
    for word in ("Yes.", "No.")
)

# %% [markdown]
# ## Where, why, who writes it, and does it matter?
# Components are selected on half of the pairs, and patched on the other half. The vector's AUC comes from persona
# prompts that it was not fitted on.

# %%
explanation = mp.explain_flips(
    model, yes, no, direction, mp.LogOdds("No", "Yes"), validation=(careful[4:], reckless[4:])
)
print(explanation)
explanation.figure().show()

# %% [markdown]
# ## Where do the selected heads look?

# %%
selected = explanation.contributions.query("is_selected and component == 'head'")[["layer", "head"]].drop_duplicates()
weights = model.read(yes, {"attention": mp.AttentionWeights(["answers", "question"])}).summary("attention")
print(weights.merge(selected).round(3).to_string())
