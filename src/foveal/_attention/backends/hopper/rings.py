"""Rings of shared-memory slots, which the producer fills and the consumers drain.

Each side counts the slots that it has passed. The count gives both the slot and its barriers' phase.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...._runtime.gluon import tma_load, warpgroup_barrier
from .products import pinned


class Ring(NamedTuple):
    pieces: gl.tuple  # of buffers, each with the slots on its first axis
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


@gluon.jit
def _barriers(SLOTS: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(barriers.index(slot), count=ARRIVALS)
    return barriers


@gluon.jit
def around(pieces: gl.tuple, WRITERS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    """No barrier may go unused: the compiler would give its place to data, which the barrier's cache later spoils."""
    SLOTS: gl.constexpr = pieces[0].shape[0]
    return Ring(pieces, _barriers(SLOTS, WRITERS), _barriers(SLOTS, READERS) if READERS > 0 else ())


@gluon.constexpr_function
def _trailing(shape: list[int]) -> list[int]:
    return [size for size in shape if size > 1]


@gluon.constexpr_function
def _slots_shape(slots: int, shape: list[int]) -> list[int]:
    return [slots, *_trailing(shape)]


@gluon.constexpr_function
def _tile_layout(layout: gl.NVMMASharedLayout, shape: list[int]) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(layout.swizzle_byte_width, layout.element_bitwidth, rank=len(_trailing(shape)))


@gluon.jit
def buffers_for(maps: gl.tuple, SLOTS: gl.constexpr) -> gl.tuple:
    """Room for each map's tile, less its axes of size one."""
    return [
        gl.allocate_shared_memory(m.dtype, _slots_shape(SLOTS, m.block_shape), _tile_layout(m.layout, m.block_shape))
        for m in maps
    ]


@gluon.jit
def for_maps(maps: gl.tuple, SLOTS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    return around(buffers_for(maps, SLOTS), 1, READERS)


@gluon.jit
def slot_of(ring: Ring, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) % ring.full.shape[0]).to(gl.int32)


@gluon.jit
def _phase_of(ring: Ring, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) // ring.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def tile(ring: Ring, count: gl.tensor) -> gl.tuple:
    slot = pinned(slot_of(ring, count))
    return [piece.index(slot) for piece in ring.pieces]


@gluon.jit
def claim(ring: Ring, count: gl.tensor) -> gl.tuple:
    """Wait until the slot is free."""
    mbarrier.wait(ring.free.index(slot_of(ring, count)), _phase_of(ring, count) ^ 1)
    return tile(ring, count)


@gluon.jit
def publish(ring: Ring, count: gl.tensor) -> None:
    mbarrier.arrive(ring.full.index(slot_of(ring, count)))


@gluon.constexpr_function
def _bytes_of(types: gl.tuple_type) -> int:
    return sum(kind.block_type.nbytes for kind in types)


@gluon.jit
def fetch(ring: Ring, count: gl.tensor, maps: gl.tuple, corners: gl.tuple) -> None:
    """Claim a slot and have the TMA unit fill and publish it."""
    pieces = claim(ring, count)
    full = ring.full.index(slot_of(ring, count))
    mbarrier.expect(full, _bytes_of(maps.type))
    for i in gl.static_range(len(maps)):
        tma_load(maps[i], corners[i], full, pieces[i])


@gluon.jit
def receive(ring: Ring, count: gl.tensor, when: gl.tensor = True) -> gl.tuple:
    """Wait until the slot is full."""
    mbarrier.wait(ring.full.index(slot_of(ring, count)), _phase_of(ring, count), when)
    return tile(ring, count)


@gluon.jit
def release(ring: Ring, count: gl.tensor, when: gl.tensor = True) -> None:
    """One thread speaks for its warpgroup. If its threads read the slot themselves, they must meet first."""
    mbarrier.arrive(ring.free.index(slot_of(ring, count)), pred=when)


@gluon.jit
def pass_over(ring: Ring, count: gl.tensor) -> None:
    """Release a slot unread. Before it is full, that would count towards its last round."""
    receive(ring, count)
    warpgroup_barrier()
    release(ring, count)
