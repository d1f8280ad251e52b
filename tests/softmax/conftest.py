import pytest
import torch

from foveal._softmax import op as operator
from foveal._softmax.backends import torch as fallback


@pytest.fixture(params=["triton", "torch"])
def device(request, monkeypatch):
    """Where to put tensors, with the kernels or with plain PyTorch serving them."""
    if request.param == "torch":
        monkeypatch.setattr(operator, "implementation", lambda place, dtype: fallback)
        return torch.device("cpu")
    pytest.importorskip("triton")
    place = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    assert operator.implementation(place, torch.float32) is not fallback
    return place
