"""What the package says of itself is true: its shapes, its docstrings and its list of names."""

import importlib
import inspect
import pkgutil
import re
import sys
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from jaxtyping import Float, jaxtyped

import mechprobe as mp
from mechprobe.engine.kernels.split import split_terms

REFERENCE = (Path(__file__).parents[1] / "docs" / "reference" / "python.md").read_text()


def functions_of(owner):
    for name, value in vars(owner).items():
        wrapped = {property: "fget", cached_property: "func", classmethod: "__func__"}.get(type(value))
        if inspect.isfunction(function := getattr(value, wrapped) if wrapped else value):
            yield name, function


def declared_shapes():
    """For the code of each function with jaxtyping annotations, those annotations by argument."""
    found = {}
    for info in pkgutil.walk_packages(mp.__path__, "mechprobe."):
        module = importlib.import_module(info.name) if not info.name.endswith("__main__") else mp
        for owner in [module, *(value for value in vars(module).values() if inspect.isclass(value))]:
            for _, function in functions_of(owner):
                notes = function.__annotations__.items()
                shapes = {key: note for key, note in notes if re.match(r"(<class 'jaxtyping\.)?Float\[", str(note))}
                if shapes and function.__module__.startswith("mechprobe"):
                    names = {"Float": Float, "Tensor": torch.Tensor}
                    found[function.__code__] = {
                        key: eval(x, names) if isinstance(x, str) else x for key, x in shapes.items()
                    }
    return found


def test_every_declared_shape_holds(folder, tmp_path):
    shapes, arguments, seen, wrong = declared_shapes(), {}, set(), set()

    def watch(frame, event, result):
        if frame.f_code not in shapes:
            return
        if event == "call":
            arguments[frame] = dict(frame.f_locals)
        elif event == "return":
            seen.add(frame.f_code.co_qualname)
            values = arguments.pop(frame) | {"return": result}
            if result is None and "return" in shapes[frame.f_code]:  # it raised
                return
            with jaxtyped("context"):  # an axis's name must mean one size throughout a call
                bad = [key for key, shape in shapes[frame.f_code].items() if not isinstance(values[key], shape)]
            wrong.update((frame.f_code.co_qualname, key) for key in bad)

    assert len(shapes) > 15
    model, prompts = mp.load(folder), [tiny.tokens(6, seed) for seed in range(4)]
    sys.setprofile(watch)
    try:
        run = mp.run_study(tiny.study(folder), tmp_path, model=model, progress=False)
        run.explain(model=model, progress=False)
        run.direction.project(model.cache(prompts[0])), run.direction.cosine(run.direction)
        mp.top_tokens(model, prompts)
        with model.steer([run.direction, run.direction.random(0)], layers=1, mode="ablate"):
            mp.compute_gradients(model, prompts, mp.TokenSetLogProb([7, 8]))
        split_terms(torch.ones(2, 3), 2)
        mp.patch(model, prompts[:2], prompts[2:], {"along": mp.Projection(run.direction)}).recovery("along")
    finally:
        sys.setprofile(None)
    assert not wrong
    assert {code.co_qualname for code in shapes} - seen <= {"Readout.measure"}  # which only raises


@pytest.mark.parametrize("name", [name for name in mp.__all__ if name != "figures"])
def test_a_public_name_is_explained(name):
    value = getattr(mp, name)
    members = [(own, getattr(value, own)) for own, _ in functions_of(value) if not own.startswith("_")]
    assert value.__doc__ and not value.__doc__.startswith(f"{name}(")  # what a dataclass makes up
    assert not [own for own, member in members if not inspect.getdoc(member)]
    assert f"::: mechprobe.{name}\n" in REFERENCE


def test_the_reference_describes_every_argument():
    """The site's strict build fails for an argument that is described and does not exist."""
    missing = []
    for name, members in re.findall(
        r"::: mechprobe\.(\w+)\n(?:    options:\n(?:      .*\n)*?      members: \[(.*)\])?", REFERENCE
    ):
        value = getattr(mp, name)
        for own in [value, *(getattr(value, member) for member in members.split(", ") if member)]:
            if inspect.isroutine(own) or (
                inspect.isclass(own) and issubclass(own, mp.Readout) and "__init__" in vars(own)
            ):
                missing += [
                    (own.__name__, argument)
                    for argument in inspect.signature(own).parameters
                    if argument != "self" and not re.search(rf"^ +\**{argument}: ", inspect.getdoc(own), re.MULTILINE)
                ]
    assert not missing


def test_an_estimate_is_a_table():
    values = np.random.default_rng(0).normal(size=(5, 3, 2))
    table = mp.summarise(values).to_frame("layer")
    assert list(table) == ["layer", "axis_1", "effect", "ci_low", "ci_high"]
    one = mp.summarise(values[:, 2, 1])
    assert table.query("layer == 2 and axis_1 == 1").iloc[0, 2:].to_dict() == pytest.approx(one.row())
    assert one.to_frame().to_dict("records") == [one.row()]


def test_a_figure_names_what_it_cannot_draw(model, direction):
    sweep = mp.patch(model, tiny.tokens(6, 0), tiny.tokens(6, 1), {"along": mp.Projection(direction)})
    assert np.shape(sweep.heatmap("along", layer=2).data[0].z) == (3, 6)
    with pytest.raises(mp.MechprobeError, match=r"no layer 7\. There is: 0, 1, 2"):
        sweep.heatmap("along", layer=7)
    with pytest.raises(mp.MechprobeError, match="no axis 'head'"):
        sweep.heatmap("along", head=0)
    with pytest.raises(mp.MechprobeError, match=r"must be \[prompt, layer\]"):
        mp.figures.layers({"flat": torch.ones(4)})
