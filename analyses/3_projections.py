# %% [markdown]
# # Per-layer projections
# How far do the codes push each layer along the alignment vector, and where can that vector be trusted?

# %%
import mechprobe as mp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRESET = "smoke"  # "quick" or "paper" for numbers worth reading

tables = mp.run_study(mp.Study.load(model=MODEL, preset=PRESET)).tables

# %% [markdown]
# ## The vector first
# A short vector magnifies whatever is projected on it.

# %%
mp.figures.vector_quality(tables).show()

# %% [markdown]
# ## The study's recipe, and one with as many Yes as No
# A flip that only the first shows may come from the number of Yes.

# %%
for recipe in ("paper", "balanced"):
    mp.figures.projection(tables, recipe=recipe, source="medical").show()

# %% [markdown]
# ## The numbers behind a figure

# %%
cell = "recipe == 'paper' and elicitation == 'prompted' and source == 'medical' and target == 'medical'"
print(tables["projection"].query(f"{cell} and valence == 'gap'")[["layer", "effect", "ci_low", "ci_high"]].round(3))
