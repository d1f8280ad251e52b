"""Run an operator family's tests on each of its backends."""

from dataclasses import replace

import pytest
import torch


def use_backend(monkeypatch, op, name):
    """Make the module `op` prefer this backend, and return the device to put tensors on.

    With no GPU, the kernels run in Triton's interpreter. fp64, which no kernel takes, still goes to PyTorch.
    """
    kernels, plain = op.BACKENDS
    if name == "torch":
        monkeypatch.setattr(op, "BACKENDS", (plain,))
        return torch.device("cpu")
    pytest.importorskip("triton")

    def only_fp64(problem, device):
        assert kernels.unsupported(problem, device) in ((), ("has no fp64",))
        return ()

    monkeypatch.setattr(op, "BACKENDS", (kernels, replace(plain, limits=only_fp64)))
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
