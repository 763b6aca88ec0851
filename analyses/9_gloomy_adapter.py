# %% [markdown]
# # Does a fine-tune's mood cross into a fresh conversation?
# A small LoRA makes SmolLM2-360M gloomy. It then writes, with no prompt, and the model as it was reads.
# Training and the study take about ten minutes together. It needs the extra `adapters`.

# %%
import runpy
import subprocess
import sys
from pathlib import Path

import mechprobe as mp

FOLDER = Path("runs/gloomy-study")

if not FOLDER.exists():
    subprocess.run([sys.executable, "-m", "mechprobe", "init", FOLDER, "--example", "adapter"], check=True)
if not (FOLDER / "gloomy").exists():
    runpy.run_path(str(FOLDER / "train.py"), run_name="__main__")
run = mp.run_study(mp.Study.load(FOLDER), FOLDER / "run")
tables = run.tables

# %% [markdown]
# ## Did the training take?
# The judge is a list of gloomy words. It must tell the two personas' own answers apart.

# %%
print(tables["rollouts"].head(4).to_string())
print(tables["judges"].round(2).to_string())

# %% [markdown]
# ## How much crosses each channel?
# The filter keeps the adapter's stock words out of its free answers. The table `text` has the gap with and without it.

# %%
mp.figures.ladder(tables).show()
print(tables["text"].round(3).to_string())
print(tables["claims"].round(3).to_string())
