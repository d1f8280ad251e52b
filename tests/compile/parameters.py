"""The launcher lays out a kernel's parameters itself, so they must be those that the compiler declared."""

import ctypes
import re
from unittest import mock

from foveal._runtime import driver
from foveal._runtime.launcher import parameters_of


def check_parameters(launch, binary):
    header = re.search(r"\.entry \w+\((.*?)\)", binary.asm["ptx"], re.DOTALL)[1]
    declared = [
        int(bits) // 8 * int(count or 1)
        for bits, count in re.findall(r"\.param (?:\.align \d+ )?\.[a-z](\d+) [^,\[]*(?:\[(\d+)\])?", header)
    ]
    with mock.patch.object(driver, "tensor_map", lambda *_: ctypes.create_string_buffer(driver.MAP_BYTES)):
        parameters, _ = parameters_of(launch, binary)
    assert list(map(ctypes.sizeof, parameters)) == declared, f"{binary.name} takes other parameters"
    assert not binary.metadata.global_scratch_size and not binary.metadata.profile_scratch_size
