"""What a user saved with an earlier release still opens, and gives the same results. `make.py` made the files."""

import functools
import json
import pickle
from pathlib import Path

import pytest
import torch
from torch.torch_version import TorchVersion

import foveal
import foveal.distributed  # registers the ring's operators
from foveal import _cli, testing
from foveal._bench.results import Report

from .make import evaluate, use

FOLDER = Path(__file__).parent / "0.1.0"
MANIFEST = json.loads((FOLDER / "manifest.json").read_text())
EXPECTED = torch.load(FOLDER / "expected.pt")
PROGRAMS = sorted(path.stem for path in FOLDER.glob("*.pt2"))
SCHEMAS = {schema.name.removeprefix("foveal::"): schema for schema in map(torch._C.parse_schema, MANIFEST["schemas"])}


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def assert_as_released(name, function):
    inputs, expected = EXPECTED[name]
    found = evaluate(function, inputs, differentiable=bool(expected["gradients"]))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", PROGRAMS)
def test_exported_programs(name):
    try:
        program = torch.export.load(FOLDER / f"{name}.pt2")
    except Exception:
        if TorchVersion(torch.__version__) < MANIFEST["torch"].partition("+")[0]:
            pytest.skip(f"torch {torch.__version__} cannot read this program, which torch {MANIFEST['torch']} saved")
        raise
    assert any(getattr(node.target, "namespace", "") == "foveal" for node in program.graph.nodes)
    assert_as_released(name, program.module())


@pytest.mark.parametrize("name", sorted(EXPECTED.keys() - PROGRAMS))
def test_pickled_objects(name):
    thing = unpickled(name)
    assert_as_released(name, functools.partial(use, thing))
    assert_as_released(name, functools.partial(use, pickle.loads(pickle.dumps(thing))))


def test_a_pickled_pattern_keeps_the_order_that_its_entries_were_given_in():
    pattern = unpickled("Pattern")
    assert (type(pattern), pattern.shape) == (foveal.sparse.Pattern, (5, 7))
    assert pattern.order.tolist() == [3, 1, 4, 2, 6, 5, 7, 0]


def test_a_pickled_explanation():
    explanation = unpickled("Explanation")
    assert type(explanation) is type(foveal.explain(*testing.random_qkv(1, 2, 2, 1, 8)))
    assert explanation.backend == "torch"
    assert "torch: runs this call" in str(explanation)


def test_pickled_test_inputs():
    packed, cache = unpickled("PackedInputs"), unpickled("PagedCache")
    assert (type(packed), type(cache)) == (testing.PackedInputs, testing.PagedCache)
    assert (packed.cu_seqlens_q.tolist(), packed.cu_seqlens_k.tolist()) == ([0, 2, 3], [0, 1, 4])
    assert (cache.k.shape, cache.page_table.shape) == ((5, 4, 2, 8), (2, 2))


@pytest.mark.parametrize("name", SCHEMAS)
def test_schemas_only_gain_arguments_with_defaults(name):
    def described(arguments):
        return [
            (a.name, str(a.real_type), a.kwarg_only, a.alias_info and (a.alias_info.is_write, a.alias_info.before_set))
            for a in arguments
        ]

    released, today = SCHEMAS[name], getattr(torch.ops.foveal, name).default._schema
    count = len(released.arguments)
    assert described(today.arguments[:count]) == described(released.arguments)
    assert all(argument.has_default_value() for argument in today.arguments[count:])
    assert described(today.returns) == described(released.returns)


def test_saved_benchmark_results(capsys):
    def holds(new, old):
        """Whether `new` has all that `old` has. It may have more keys."""
        if isinstance(old, dict):
            return all(key in new and holds(new[key], value) for key, value in old.items())
        if isinstance(old, list):
            return len(new) == len(old) and all(map(holds, new, old))
        return new == pytest.approx(old)

    text = (FOLDER / "bench.json").read_text()
    assert holds(json.loads(Report.from_json(text).to_json()), json.loads(text))
    assert _cli.main(["bench", "--show", str(FOLDER / "bench.json")]) == 0
    shown = capsys.readouterr().out
    for means in json.loads(text)["means"].values():
        assert means and all(f"{mean['geometric_mean']:.3f}x" in shown for mean in means)
