import os
import subprocess
import sys

import pytest
import torch

import foveal

PROGRAM = """
import importlib.metadata, pickle, sys
import neighbour, padding, xformers

class Mine: ...

pickle.dumps(Mine())
print(__name__, sys.argv[1:], xformers.__name__, padding.OWNER, bool(importlib.metadata.version("flash_attn")))
sys.exit(7)
"""


def test_version(foveal_command):
    assert foveal_command("--version") == (0, f"foveal {foveal.__version__}")


def test_a_listing_ends_quietly_when_its_reader_has_gone():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        command = [sys.executable, "-m", "foveal", "bench", "--list", "forward"]
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert "BrokenPipeError" not in done.stderr
    assert "Traceback" not in done.stderr


def test_info_names_versions_and_backends(foveal_command):
    status, text = foveal_command("info")
    assert status == 0
    assert f"torch {torch.__version__}" in text
    assert "torch ready, the default" in text.partition("cpu device")[2]
    assert "hopper ready" not in text.partition("cpu device")[2]
    assert ("cuda missing" in text) != torch.cuda.is_available()


def test_info_says_how_to_get_what_is_missing(foveal_command, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in foveal_command("info")[1]


@pytest.mark.parametrize("target", [["job/main.py"], ["-m", "main"]])
def test_run_starts_a_program_as_python_would(tmp_path, target):
    (job := tmp_path / "job").mkdir()
    (job / "main.py").write_text(PROGRAM)
    (job / "neighbour.py").touch()
    (job / "padding.py").write_text("OWNER = 'user'")
    arguments = ["-m", "--help", "--", "two words"]
    command = [sys.executable, "-m", "foveal", "run", *target, *arguments]
    done = subprocess.run(command, cwd=job if "-m" in target else tmp_path, capture_output=True, text=True)
    assert done.stdout == f"__main__ {arguments} foveal.compat.xformers user True\n", done.stderr
    assert done.returncode == 7


@pytest.mark.parametrize(("arguments", "message"), [([], "name a script"), (["missing.py"], "no file missing.py")])
def test_run_needs_a_program(foveal_command, arguments, message):
    status, text = foveal_command("run", *arguments)
    assert status == 2
    assert message in text


def test_run_names_a_missing_module(foveal_command, monkeypatch):
    for name in ("argv", "path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setattr(foveal.compat, "install", lambda libraries: None)
    status, text = foveal_command("run", "-m", "missing.main")
    assert status == 2
    assert "no module 'missing.main'" in text
