"""Every benchmark script runs at toy size. Each asserts that mechprobe and its peers give the same numbers."""

from pathlib import Path

import pytest
import tiny
import transformers
from conftest import GPT2

# Script name to its arguments and a string from its last line of output. MODEL stands for a tiny model's directory,
# and GPT2 for that of one with GPT-2's tokenizer.
CASES = {
    "calibration.py": (["codes", "quick", 1], "%"),
    "circuits.py": (["--toy"], "`generate` with a readout"),
    "held_out.py": (["--toy", "--patched", "GPT2"], "Mixture of experts"),
    "judges.py": (["MODEL", "ROLLOUTS", 1], "Above 0.5"),
    "memory.py": (["MODEL"], "against float32 weights"),
    "run.py": (["--toy", "--model", "MODEL", "--larger", "MODEL", "--patched", "GPT2"], "Sampling"),
    "calls.py": (["--toy", "--model", "MODEL"], "Mixture of experts"),
    "sweeps.py": (["--toy"], "model.edit"),
}
TESTED_ELSEWHERE = {"gpu.py", "unpacked.py"}  # on the simulated device, and with TransformerLens 3.9
LIBRARIES = {"peers.py", "timing.py"}


def test_every_script_has_a_case():
    scripts = {path.name for path in (Path(__file__).parents[1] / "benchmarks").glob("*.py")}
    assert scripts == {*CASES, *TESTED_ELSEWHERE, *LIBRARIES}


@pytest.mark.parametrize("script", CASES)
def test_a_benchmark_runs(script, run_benchmark, tmp_path):
    arguments, expected = CASES[script]
    gpt2_tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2, chat_template=tiny.TEMPLATE)
    model_directory = tiny.build(tmp_path / "llama")
    directories = {"MODEL": model_directory, "ROLLOUTS": tmp_path / "rollouts.csv"}
    if "GPT2" in arguments:
        directories["GPT2"] = tiny.build(tmp_path / "gpt2", words=gpt2_tokenizer, vocab_size=len(gpt2_tokenizer))
    output = run_benchmark(script, *(directories.get(value, value) for value in arguments))
    assert expected in output.splitlines()[-1]
