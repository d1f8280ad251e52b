"""The launcher lays out a kernel's parameters itself, so they must be those that the compiler declared."""

import re
import struct

from foveal._runtime.launcher import parameters_of


def check_parameters(bound, binary):
    header = re.search(r"\.entry \w+\((.*?)\)", binary.asm["ptx"], re.DOTALL)[1]
    declared = [
        int(bits) // 8 * int(count or 1)
        for bits, count in re.findall(r"\.param (?:\.align \d+ )?\.[a-z](\d+) [^,\[]*(?:\[(\d+)\])?", header)
    ]
    passed = [struct.calcsize("<" + parameter.format) for parameter in parameters_of(bound, binary, 0)]
    assert passed == declared, f"{binary.name} takes other parameters"
    assert not binary.metadata.global_scratch_size and not binary.metadata.profile_scratch_size
