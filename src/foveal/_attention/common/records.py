"""The records that kernels are given. A field that is None is a feature that is off, and costs nothing.

A record that may itself be None holds no None: Triton 3.6 fails when it tests one that does.
"""

from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, TypeVar


@dataclass(frozen=True, kw_only=True)
class Config:
    """What a kernel is compiled for."""

    tile_outer: int  # rows of the tile that a thread block keeps: queries, or keys if `kv_outer`
    tile_inner: int  # rows of each tile that its main loop loads
    dim: int
    v_dim: int
    head_dim_chunks: tuple[int, ...]  # one or two powers of two that cover `dim`, such as (64, 32) for 96
    v_dim_chunks: tuple[int, ...]
    kv_outer: bool = False
    pack_gqa: int = 1  # query heads that share a tile, interleaved token by token
    page_size: int = 0
    fused_exp: bool = False  # see softmax.py
    block_scaled: bool = False  # likewise
    shift_slack: float = 0.0  # likewise, as a power of two
    max_offset: float = 0.0  # P is scaled by 2**max_offset, to use the range of fp8 or fp16
    two_level: bool = False  # each block's product is summed apart, and accumulated outside the tensor cores
    fixed_split: int = 0  # the keys of each split, for batch invariance: see fixed_splits.py
    fast_tanh: bool = False
    interpreted: bool = False  # Triton's interpreter runs no inline PTX
    precision: str = "ieee"  # of fp32 matrix products
    score_mod: Any = None  # this and the next five are generated functions: see mod_source.py
    captured_gradients: Any = None
    captured_gradients_of_slope: Any = None
    mask_mod: Any = None
    mask_bounds: Any = None
    range_bounds: Any = None
    unit_slope: bool = False  # the score function only adds to the score
    score_mod_branches: bool = False  # it is a `branching_score_function`, and gives no slope
    has_mask_mod: bool = False
    block_size: tuple[int, ...] = ()  # the queries and keys of a block mask's blocks

    @property
    def padded_dim(self) -> int:
        return sum(self.head_dim_chunks)

    @property
    def max_padded_dim(self) -> int:
        return max(self.padded_dim, sum(self.v_dim_chunks))

    @property
    def without_fused_exp(self) -> "Config":
        return replace(self, fused_exp=False)


AnyConfig = TypeVar("AnyConfig", bound=Config)


def common_config(cfg: Config) -> Config:
    """Drop a backend's own fields, so that they do not have a shared kernel compiled again."""
    return Config(**{field.name: getattr(cfg, field.name) for field in fields(Config)})


class Tiling(NamedTuple):
    """The tiles of a portable Triton kernel, and its launch."""

    tile_outer: int
    tile_inner: int
    warps: int
    stages: int


class View(NamedTuple):
    """The pointer and the strides of a (batch, rows, heads, dim) tensor."""

    base: Any
    batch: int
    row: int
    head: int
    dim: int


class Vector(NamedTuple):
    base: Any
    stride: int


class Table(NamedTuple):
    base: Any
    stride: int
    column_stride: int


class ScoreTensor(NamedTuple):
    """The pointer and the strides of a mask or a bias, which broadcasts to (B, H, Lq, Lk)."""

    base: Any
    batch: int
    head: int
    row: int
    column: int
    columns: int  # Lk again, with its divisibility known
    rows_differ: bool
    of_new_keys: bool  # see `Options`; the columns are then Lq
    is_additive: bool  # a mask that is a bias: see `with_bias_as_mask`


class BiasGrad(NamedTuple):
    """The (B, H, Lq, Lk) gradient of a bias, to which a backward kernel writes its dS: see bias_grad.py."""

    base: Any
    batch: int
    head: int
    row: int
    columns: int  # at least Lk
    is_shared: bool  # by sequences or heads, which then add to it atomically


class SeqlenParams(NamedTuple):
    """Where the sequences lie in the tensors. `Operands` describes the index tensors."""

    sequences: int
    queries: int  # rows in the tensors
    keys: int
    k_batches: int  # or pages
    top_left: int
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    q_lengths: Any
    k_lengths: Any
    k_start: Any
    cache_rows: Any
    page_table: Any
    lengths_exceed_cache: bool  # see `Options`
    trim_margin: Any  # if given, queries more than this far before the first key are left out of the sequence


class LocalMask(NamedTuple):
    """The causal, sliding-window and chunked masks, which depend on positions alone."""

    left: Any
    right: Any
    sink_tokens: Any
    chunk: Any
    depths: Any = None  # (B, Lq), of the nodes of a draft tree: see draft_tree.py


class ScoreParams(NamedTuple):
    """The true score is `softmax_scale` times the kernel's, so that this last factor can join the exponent's."""

    scale: float  # the caller's, for dQ and dK
    pre_scale: Any  # multiplies Q K^T first, where softcap, a bias or the scale's sign needs that
    softmax_scale: float  # positive
    softcap: Any
    bias: Any
    alibi_slopes: Any
    sink_logits: Any
    q_descale: Any
    k_descale: Any
    v_descale: Any


class Dropout(NamedTuple):
    """Each row and each column has a random key of two 32-bit words: see dropout.py."""

    row_keys: Any
    column_keys: Any
    second_word: int  # the stride from a key's first word to its second
    threshold: int
    keep_scale: float  # 1 / (1 - p)


class Array(NamedTuple):
    """A tensor with any number of axes."""

    base: Any
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


class Captured(NamedTuple):
    """What a score or mask function reads beside its arguments."""

    tensors: tuple[Array, ...]
    integers: tuple[int, ...]


class BlockTable(NamedTuple):
    """Whether each block of a block mask is empty, partial or full: see block_lists.py."""

    base: Any  # (sequences or 1, H or 1, rows, columns)
    sequence_stride: int
    head_stride: int
    rows: int
    columns: int


class Params(NamedTuple):
    heads: int
    group: int  # query heads for each KV head
    seqlens: SeqlenParams
    local: LocalMask
    score: ScoreParams
    mask: Any
    dropout: Any
    dbias: Any  # a BiasGrad, in the one launch that writes it
    compact_stats: bool  # see bwd_preprocess.py
    score_mod: Any = None  # a Captured
    mask_mod: Any = None  # likewise, for mask_mod and a block mask together
    block_table: Any = None
    flushed: Any = None  # fp32 scratch for the accumulators: see long_sums.py


class Schedule(NamedTuple):
    """How a linear index maps to a work tile: see tile_scheduler.py."""

    total: int  # work tiles
    tiles: int  # outer tiles in each sequence; in all of them if they are packed
    heads: int
    heads_per_block: int  # query heads that each of those `heads` stands for
    l2_swizzle: int = 1  # heads in a section, whose tiles are interleaved, longest first
    swizzled_heads: int = 0  # heads in sections of that size; all the others form one last section
    batch_minor: int = 0  # neighbouring work tiles differ in their sequence rather than their head
    splits: tuple[int, ...] = ()  # if a backward tile's inner blocks are split: into how many parts, each one a head


class WorkTable(NamedTuple):
    """How the GPU has divided a call, by its real lengths: see work_table.py."""

    base: Any  # int32: a header, and then a plane with an entry for each sequence for each of its columns
    heads: int  # KV heads
    heads_per_block: int  # the query heads of each


class BlockLists(NamedTuple):
    """For each outer tile, the inner tiles in which a mask leaves anything visible: see block_lists.py."""

    lists: Any
    sequence_stride: int
    head_stride: int
    tile_stride: int
    by_keys: bool  # the mask is the same for every query
    capacity: int  # the entries of a list


class RowOutputs(NamedTuple):
    """The forward pass's results of shape (B, H, Lq).

    `row_max` and `log_sum` are kept only for a backward pass. Otherwise they point at the LSE, and are not written.
    That is tested at run time, so that inference and training share one compiled kernel.
    """

    lse: Any = None
    row_max: Any = None
    log_sum: Any = None  # log2 of the row's sum, relative to `row_max`
    max_score: Any = None  # only if the caller asked for it


class DqAccum(NamedTuple):
    """The fp32 sums of dQ, and how far the backward kernel's roles have come with them: see dq_accum.py."""

    base: Any  # (blocks, 128, padded dim), by sequence and then by head
    blocks: int
    prezeroed: int  # the first blocks, which the preprocess kernel zeroes
    next_to_zero: Any  # a counter of blocks
    is_zeroed: Any  # (blocks,)
    tiles_done: Any  # (blocks,): at a head's first block, the work tiles that have added all their terms


class RowStats(NamedTuple):
    """What the backward pass needs of each query, with every sequence padded to whole tiles: see bwd_preprocess.py."""

    base: Any  # (planes, B, H, rows)
    plane: int  # the stride between planes
    rows: int
    dq_accum: Any  # a DqAccum, if dQ is accumulated across thread blocks


def without_functions(params: Params, cfg: Config) -> tuple[Params, Config]:
    """For a kernel that calls no score or mask function, so that a new one does not have it compiled again."""
    cfg = replace(cfg, score_mod=None, mask_mod=None, unit_slope=False, has_mask_mod=False, block_size=())
    return params._replace(score_mod=None, mask_mod=None, block_table=None), cfg
