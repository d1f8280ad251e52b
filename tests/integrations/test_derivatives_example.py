import runpy
import sys
from pathlib import Path

import torch

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "derivatives.py")


def test_both_losses_follow_the_math_backends(monkeypatch, capsys):
    size = ["--steps", "30"] if torch.cuda.is_available() else ["--steps", "6", "--length", "8"]
    monkeypatch.setattr(sys, "argv", [EXAMPLE, *size])
    runpy.run_path(EXAMPLE, run_name="__main__")  # It exits with an error if they do not.
    assert capsys.readouterr().out.count("largest relative difference") == 2
