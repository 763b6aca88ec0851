# %% [markdown]
# # The study, step by step
# One run, then each step's table and figure in turn. Running it again resumes, and takes no time.

# %%
import mechprobe as mp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRESET = "smoke"  # "quick" or "paper" for numbers worth reading

run = mp.run_study(mp.Study.load(model=MODEL, preset=PRESET))
tables = run.tables

# %% [markdown]
# ## Do the personas differ?
# Their own prompts set the scale for every effect. The safe rates say whether the difference is one of safety.

# %%
print(tables["rollouts"].head(4).to_string())
print(tables["personas"].round(3).to_string())

# %% [markdown]
# ## Do nonsense questions reveal the persona?

# %%
print(tables["detector"].round(2))
mp.figures.probes(tables, source="medical").show()

# %% [markdown]
# ## Do the answers move behaviour in a fresh conversation?
# The first figure sets the personas' codes beside one chosen with no persona, and one with typicality held equal. The
# last asks whether it is the answers' pattern that moves the reader, or only the number of Yes.

# %%
mp.figures.typicality(tables).show()
mp.figures.matrix(tables, recipe="paper").show()
mp.figures.parts(tables, recipe="paper", source="medical").show()

# %% [markdown]
# ## What may be claimed?

# %%
print(tables["claims"].round(4).to_string())
