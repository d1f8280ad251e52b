import pytest

from foveal._softmax import op
from tests.support.backends import use_backend


@pytest.fixture(params=["triton", "torch"])
def device(request, monkeypatch):
    return use_backend(monkeypatch, op, request.param)
