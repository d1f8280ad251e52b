"""What the launcher takes for granted about the CUDA driver, and how it reports the driver's errors."""

import random

import pytest
import torch

from foveal._runtime import driver

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_only_the_first_word_of_a_tensor_map_depends_on_the_address(dtype):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs a TMA unit")
    tensors = [torch.empty(size, device="cuda") for size in (1, 1 << 10, 1 << 24)]
    addresses = [tensor.data_ptr() + 16 * random.Random(n).randrange(1 << n) for tensor in tensors for n in range(12)]

    def other_words(*address):
        return driver.tensor_map(0, dtype, (1, 64, 32), 3, (3, 700, 64), (44800, 64, 1), *address)[8:]

    assert {other_words(address) for address in addresses} == {other_words()}


def test_an_error_names_the_call():
    driver.ensure_context(torch.ones(1, device="cuda").device.index)
    with pytest.raises(RuntimeError, match=r"CUDA error in cuTensorMapEncodeTiled: \w+"):
        driver.tensor_map(0, torch.float32, (8, 8), 0, (8, 8), (3, 1))
