"""Peak memory with half-precision weights and float32 arithmetic, and the difference from float32 weights (Linux).

python benchmarks/memory.py [MODEL]
"""

import resource
import sys

import numpy as np

import mechprobe as mp
from mechprobe.engine import GIB
from mechprobe.models.checkpoint import Checkpoint
from mechprobe.toolkit.load import load

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-1.7B-Instruct"
imports = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
rng = np.random.default_rng(0)
context, answers = rng.integers(10, 500, 600).tolist(), rng.integers(10, 500, (4, 4, 20)).tolist()
prompts, readouts = [[*context, 10 + i] for i in range(4)], {"scores": mp.LogProb(answers), "states": mp.Activations()}

half = load(name, weights="half", device="cpu").read(prompts, readouts)
peak = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - imports) * 1024
stored = sum(path.stat().st_size for path in Checkpoint.open(name).folder.glob("*.safetensors"))
print(f"peak above imports {peak / GIB:.2f} GiB; checkpoint {stored / GIB:.2f} GiB; ratio {peak / stored:.2f}")
wide = load(name, weights="float32", device="cpu").read(prompts, readouts)
states = ((half["states"] - wide["states"]).norm(dim=-1) / wide["states"].norm(dim=-1)).max()
scores = (half["scores"] - wide["scores"]).abs().max()
print(f"against float32 weights: log-probabilities {scores:.1e}, activations {states:.1e}")
