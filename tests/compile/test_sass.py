"""The checks of machine code find what they look for."""

import pytest

from . import sass

WGMMA = "HGMMA.64x64x16.F32.BF16 R24, R8, gdesc[UR4].tnspB, R24, gsb0"
OTHER_WGMMA = "HGMMA.64x64x16.F32.BF16 R56, gdesc[UR8], RZ, !UPT, gsb0"


def listing(*lines):
    return sass.parse("".join(f"/*{n * sass.SIZE:04x}*/ {line} ;\n" for n, line in enumerate([*lines, "EXIT"])))


def wait(groups):
    return f"WARPGROUP.DEPBAR.LE gsb0, {groups:#x}"


@pytest.mark.parametrize(
    ("lines", "faults"),
    [
        ([WGMMA, "MOV R11, R0", wait(0)], [1]),
        ([WGMMA, "MOV R12, R0", "STSM.16.M88.4 [R0], R8", wait(0), "MOV R8, R0"], []),
        ([WGMMA, "LDS.128 R8, [R0]", "IMAD.WIDE R7, R0, R1, R2", "SHFL.BFLY PT, R9, R0, 0x1, 0x1f"], [1, 2, 3]),
        ([WGMMA, OTHER_WGMMA, wait(1), "MOV R8, R0"], []),
        ([OTHER_WGMMA, WGMMA, wait(1), "MOV R8, R0"], [3]),
        (["MOV R8, R0", WGMMA, "@P0 BRA 0x0", wait(0)], [0]),
    ],
)
def test_overwritten_operands(lines, faults):
    assert sass.overwritten_operands(listing(*lines)) == [n * sass.SIZE for n in faults]


def test_only_the_innermost_loops_spills_count():
    code = listing("STL [R1], R0", "LDL R0, [R1]", WGMMA, wait(0), "@P0 BRA 0x10", "@P1 BRA 0x0")
    assert [sass.spills_in(loop) for loop in sass.main_loops(code)] == [1]
