"""False claims, coverage and power in simulated worlds, at exactly a preset's sizes.

    python benchmarks/calibration.py codes|replies PRESET RUNS [READERS_PER_WRITER]

`codes` has the three headline claims, and `replies` those on free text and on sampled replies. Building a run's
contexts takes most of the time, so each writer can serve several runs with independent readers.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import simulate
import simulate_replies

kind, preset, *counts = sys.argv[1:]
simulation = {"codes": simulate, "replies": simulate_replies}[kind]
claims = simulation.simulate_claims(simulation.load_study(preset), *map(int, counts))
print(simulation.compute_rates(claims).to_string(float_format="{:.1%}".format))
if kind == "codes":
    print(f"\nFalsely made:\n{simulate.compute_false_claim_rates(claims).map('{:.1%}'.format).to_string()}")
