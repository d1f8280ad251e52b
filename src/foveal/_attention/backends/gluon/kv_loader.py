"""How the producer warp fills the K and V stages of a forward kernel.

The kernel knows only these functions and the pipelines that they fill. A K stage holds (N, dim), and a V stage holds
(N, v_dim), or (v_dim, N) if V is transposed. Keys past the end of the sequence are zeros in both.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...._runtime import Buffer
from ...common.records import Config, SeqlenParams
from ...common.seqlen import SeqlenInfo, packed_first_block
from ...problem import Operands
from .pipeline import Pipeline, load_stage, tma_pipeline
from .tma import TmaTensor, dense_tma_tensor, load_rows, sequence_tma_tensor, stage_bytes

TRANSPOSED_V_PADDING = gl.constexpr(128)  # keys, to a multiple of which each sequence is padded


class KVLoader(NamedTuple):
    k: TmaTensor
    v: TmaTensor
    v_transposed: bool


def make_kv_loader(operands: Operands, cfg: Config, transposed_v: Buffer | None = None) -> KVLoader:
    """Load contiguous sequences by TMA. A `transposed_v` of (sequences or 1, heads, v_dim, keys) replaces V."""
    if transposed_v is None:
        v = sequence_tma_tensor(operands.v, cfg.tile_inner, cfg.v_dim_chunks)
    else:
        v = dense_tma_tensor(transposed_v, *((chunk, cfg.tile_inner) for chunk in cfg.v_dim_chunks))
    k = sequence_tma_tensor(operands.k, cfg.tile_inner, cfg.head_dim_chunks)
    return KVLoader(k=k, v=v, v_transposed=transposed_v is not None)


def kv_stage_bytes(loader: KVLoader) -> tuple[int, int]:
    return stage_bytes(loader.k), stage_bytes(loader.v)


@gluon.jit
def make_k_pipeline(loader: KVLoader, STAGES: gl.constexpr, CONSUMERS: gl.constexpr) -> Pipeline:
    return tma_pipeline(loader.k.maps, STAGES, CONSUMERS)


@gluon.jit
def make_v_pipeline(loader: KVLoader, STAGES: gl.constexpr, CONSUMERS: gl.constexpr) -> Pipeline:
    return tma_pipeline(loader.v.maps, STAGES, CONSUMERS)


@gluon.jit
def load_k(
    loader: KVLoader, pipe: Pipeline, count: gl.tensor, seqlen: SeqlenInfo, kv_head: gl.tensor, start: gl.tensor
) -> None:
    """Acquire a K stage, and fill it with the sequence's keys from `start`."""
    load_rows(pipe, count, loader.k, seqlen, kv_head, start, True)


@gluon.jit
def load_v(
    loader: KVLoader,
    pipe: Pipeline,
    count: gl.tensor,
    seqlen: SeqlenInfo,
    kv_head: gl.tensor,
    start: gl.tensor,
    seqlens: SeqlenParams,
) -> None:
    """Acquire a V stage, and fill it with the sequence's values from `start`."""
    if loader.v_transposed:
        batch, column = transposed_v_origin(seqlen, seqlens)
        coords: gl.tuple = ()
        for i in gl.static_range(len(loader.v.maps)):
            coords += ((batch, kv_head, i * loader.v.maps[0].block_shape[2], column + start),)
        load_stage(pipe, count, loader.v.maps, coords)
    else:
        load_rows(pipe, count, loader.v, seqlen, kv_head, start, True)


@triton.jit
def transposed_v_origin(seqlen: SeqlenInfo, seqlens: SeqlenParams) -> tl.tuple:
    """Return a sequence's batch index and first column in a transposed V."""
    batch = seqlen.seq_idx if seqlens.cu_seqlens_k is None else seqlen.seq_idx * 0
    block = packed_first_block(seqlens.cu_seqlens_k, seqlen.seq_idx, seqlens.keys, TRANSPOSED_V_PADDING, 1)
    return batch, block * TRANSPOSED_V_PADDING
