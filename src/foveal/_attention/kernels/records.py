"""The records that kernels are given. A field that is None is a feature that is off, and costs nothing.

A record that may itself be None holds no None: Triton 3.6 fails when it tests one that does.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Config:
    """What a kernel is compiled for."""

    own: int  # rows of the tile that a block owns
    step: int  # rows of each streamed tile
    dim: int
    v_dim: int
    widths: tuple[int, ...]  # the powers of two that cover `dim`
    v_widths: tuple[int, ...]
    by_keys: bool = False  # the block owns keys and streams queries
    pack: int = 1  # query heads that share a tile, interleaved token by token
    page_size: int = 0
    fused_exp: bool = False  # see softmax.py
    lift: float = 0.0  # probabilities are kept 2**lift too large, to use the range of fp8
    fast_tanh: bool = False
    interpreted: bool = False  # and so without inline PTX
    precision: str = "ieee"  # of fp32 matrix products

    @property
    def widest(self) -> int:
        return max(sum(self.widths), sum(self.v_widths))


class View(NamedTuple):
    """A tensor of shape (batch, rows, heads, dim)."""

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


class Grid(NamedTuple):
    """A mask or a bias."""

    base: Any
    batch: int
    head: int
    row: int
    column: int
    columns: int  # Lk again, with its divisibility known
    rows_differ: bool


class Layout(NamedTuple):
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
    blind_margin: Any  # if given, queries more than this far before the first key are left out of the sequence


class Rule(NamedTuple):
    """Which keys a query sees, by position."""

    left: Any
    right: Any
    sink_tokens: Any
    chunk: Any


class Scoring(NamedTuple):
    """Kernels keep scores in a `unit` of their own, so that the last multiplication can join the exponent's."""

    scale: float
    gain: Any  # what a dot product is first multiplied by
    unit: float  # positive
    softcap: Any
    bias: Any
    alibi_slopes: Any
    sink_logits: Any
    q_descale: Any
    k_descale: Any
    v_descale: Any


class Dropout(NamedTuple):
    row_keys: Any
    column_keys: Any
    second_word: int  # how far each key's second word lies from its first
    threshold: int
    gain: float


class Problem(NamedTuple):
    heads: int
    group: int  # query heads for each key head
    layout: Layout
    rule: Rule
    scoring: Scoring
    mask: Any
    dropout: Any


class Schedule(NamedTuple):
    """How the owned tiles are numbered."""

    total: int
    tiles: int  # in each sequence; in all of them if they are packed
    heads: int
    fold: int  # query heads that each of those stands for
    section: int = 1  # heads whose tiles are interleaved, longest first
    lead: int = 0  # heads in such sections; all the others are in the last
    batch_minor: int = 0  # neighbouring work differs in its sequence rather than its head


class Survey(NamedTuple):
    """For each owned tile, the streamed tiles in which a mask shows anything: see survey.py."""

    lists: Any
    sequence_stride: int
    head_stride: int
    tile_stride: int


class RowOutputs(NamedTuple):
    """The forward pass's results of shape (B, H, Lq)."""

    lse: Any = None
    peak: Any = None
    log_sum: Any = None


class Terms(NamedTuple):
    """What the backward pass needs of each query, with every sequence padded to whole tiles: see terms.py."""

    base: Any  # of (planes, B, H, rows)
    plane: int
    rows: int
    dq_sums: Any  # of (B, H, rows, the widths' sum), if dQ is summed across blocks
