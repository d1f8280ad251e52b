"""An attention call, normalised. Backends see these records and nothing of the public arguments."""

import math
from typing import Any, NamedTuple

import torch

from .._runtime import features_of, minimum
from .._runtime.arguments import contiguous_strides
from .._runtime.checks import LARGEST_FP32

UNBOUNDED = -1
WHOLE_GPU = -1
MAX_LENGTH = 1 << 29  # positions, windows and chunks are summed in 32 bits
ACCURATE_TERMS_PER_EPS = 1 << 25  # see `longest_accurate_sum`
SMALLEST_DIVISOR = 2.0**-16  # of ALiBi's slopes, which must stay far from overflowing
TINY = 1e-30  # A smaller softmax_scale could round to zero, and turn a masked score, -inf, into NaN.
FP8 = torch.float8_e4m3fn
FUNCTION_FEATURES = {"score_mod", "mask_mod", "block_mod", "captured", "integers", "block_mask", "block_shape"}
_HINTS = {"max_queries", "backend", "sm_margin", "out_order", "dv_joins_dk"}  # Any backend may ignore these.


class Operands(NamedTuple):
    """Tensors, or the buffers that stand for them in a plan. Any may have any strides.

    Packed tensors have a batch axis of one. Masks, biases and dropout go by position in the tensors;
    everything else goes by position in the sequence. With pages, Lk is `page_table.shape[1] * page_size`.
    Offsets and lengths may hold anything, and are clamped to the tensors.
    """

    q: Any  # (B, Lq, H, D)
    k: Any  # (B, Lk, Hk, D), or (pages, page_size, Hk, D)
    v: Any  # as k, with its own last axis
    bias: Any = None  # four axes, each as in (B, H, Lq, Lk) or of size one
    sink_logits: Any = None  # (H,)
    mask: Any = None  # as bias; boolean, except within a backend: see `with_bias_as_mask`
    alibi_slopes: Any = None  # (sequences or 1, H)
    q_descale: Any = None  # (sequences, Hk)
    k_descale: Any = None
    v_descale: Any = None
    dropout_keys: Any = None  # see dropout.py
    cu_seqlens_q: Any = None  # (sequences + 1,); integers are int32 or int64
    cu_seqlens_k: Any = None
    q_lengths: Any = None  # (sequences,)
    k_lengths: Any = None  # where the keys end: k_start is not yet subtracted
    k_start: Any = None
    page_table: Any = None  # (sequences, pages of each)
    cache_rows: Any = None  # (sequences,): the batch index in k and v of each sequence
    key_indices: Any = None  # (B, Lq, 1 or Hk, n): each query's chosen keys, in blocks of `key_block`
    captured: Any = None  # a list: the tensors of score_mod, then of mask_mod, then of block_mod
    block_mask: Any = None  # a list: counts (sequences or 1, H or 1, rows) and indices, of partial and of full blocks

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def ragged(self) -> bool:
        """Return whether sequences may differ in their lengths."""
        bounds = (self.cu_seqlens_q, self.cu_seqlens_k, self.q_lengths, self.k_lengths, self.k_start)
        return any(bound is not None for bound in bounds)

    @property
    def by_name(self) -> dict[str, Any]:
        """With an entry of its own for each tensor in a list."""
        named = dict(zip(self._fields, self, strict=True))
        for name in ("captured", "block_mask"):
            named.update({f"{name}[{index}]": tensor for index, tensor in enumerate(named.pop(name) or ())})
        return named

    @property
    def key_positions(self) -> int:
        """Return Lk."""
        return self.k.shape[1] * (1 if self.page_table is None else self.page_table.shape[1])

    @property
    def out_shape(self) -> tuple[int, int, int, int]:
        return (*self.q.shape[:3], self.v.shape[3])

    @property
    def out_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.q.dtype == FP8 else self.q.dtype

    @property
    def lse_shape(self) -> tuple[int, int, int]:
        return self.q.shape[0], self.q.shape[2], self.q.shape[1]

    @property
    def lse_dtype(self) -> torch.dtype:
        return torch.float64 if self.q.dtype == torch.float64 else torch.float32


class Options(NamedTuple):
    scale: float
    left: int = UNBOUNDED  # the window; causal attention has right == 0
    right: int = UNBOUNDED
    sink_tokens: int = 0
    chunk: int = 0  # 0 for none
    top_left: bool = False
    softcap: float = 0.0  # 0 for none
    dropout_p: float = 0.0
    max_queries: int = 0  # in one packed sequence, or 0 if unknown; only a hint
    deterministic: bool = False
    backend: str = ""  # empty for the best that can run
    lengths_exceed_cache: bool = False  # by new tokens that found no slot, which still place the queries
    batch_invariant: bool = False
    mask_of_new_keys: bool = False  # the mask's columns are the queries' own keys, and earlier keys are visible
    sm_margin: int = WHOLE_GPU  # SMs left to other streams; 0 reserves none, but schedules for a shared GPU
    score_mod: str = ""  # a graph: see mods/graph.py
    mask_mod: str = ""
    block_mod: str = ""  # the mask function of the block mask
    integers: Any = None  # a list: those that the functions read, in the order of `captured`
    block_shape: Any = None  # a list: a block's queries and keys, and the keys that the block mask spans
    max_scores: bool = False
    draft_tree: bool = False  # the mask's columns for the queries' own keys may be a tree, as with `mask_of_new_keys`
    out_order: str = "blh"  # in memory, of the axes batch, length and heads of the forward pass's output
    key_block: int = 1  # the consecutive keys that an entry of `key_indices` stands for
    dv_joins_dk: bool = False  # the backward pass may add dV to dK's first channels, and return zeros for it

    @property
    def has_mask_function(self) -> bool:
        return bool(self.mask_mod) or self.block_shape is not None

    @property
    def shares_gpu(self) -> bool:
        return bool(self.sm_margin != WHOLE_GPU)


class AttentionProblem(NamedTuple):
    """What a backend is asked whether it can run."""

    operands: Operands
    options: Options
    trains: bool = False  # there is a backward pass too

    @property
    def features(self) -> frozenset[str]:
        return features_of(self.operands, self.options) - _HINTS

    @property
    def has_no_scores(self) -> bool:
        operands = self.operands
        lists = () if operands.key_indices is None else operands.key_indices.shape
        return 0 in (*operands.q.shape, *operands.v.shape, operands.sequences, operands.key_positions, *lists)


class Result(NamedTuple):
    """What a forward pass returns. The output has `out_strides`, and the others are contiguous."""

    out: Any
    lse: Any
    # (2, B, H, Lq), or None if no backward pass will follow: row_max and log(row_sum), in the backend's own units.
    # They are kept apart because the LSE, their sum, would round away the second when the first is huge.
    # With `max_scores` there is one more plane, the last, which holds them.
    stats: Any


class BackwardInputs(NamedTuple):
    """What a backward pass is given. Without `stats`, which are then derived from it, any LSE may be given."""

    dout: Any
    dlse: Any  # or None
    out: Any
    lse: Any
    stats: Any


class Gradients(NamedTuple):
    """Contiguous, and each of the shape and dtype of its operand."""

    q: Any
    k: Any
    v: Any
    bias: Any  # None unless asked for
    sink_logits: Any  # None without sink logits


class Tangents(NamedTuple):
    """A direction in which the operands move. Each has its operand's dtype, and any strides."""

    q: Any
    k: Any
    v: Any
    bias: Any  # or None
    sink_logits: Any  # or None


class DualResult(NamedTuple):
    """What forward mode returns: a `Result` with its `stats`, and two tangents."""

    out: Any
    lse: Any
    stats: Any
    out_tangent: Any
    lse_tangent: Any


def longest_accurate_sum(dtype: torch.dtype) -> int:
    """Return how many terms the tensor cores may add up for a result of this dtype.

    They truncate their fp32 sum, which so loses about 2^-27 of itself for each term. This many lose a quarter of an
    ulp. TF32 counts as fp16.
    """
    return int(torch.finfo(torch.bfloat16 if dtype == torch.bfloat16 else torch.float16).eps * ACCURATE_TERMS_PER_EPS)


def scatter_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Return the dtype in which the gradients of chosen keys are added up in memory.

    A key gets its terms one by one, from every list that names it, so an fp32 result would show each rounding. Apple's
    GPUs have no fp64.
    """
    return torch.float32 if dtype.itemsize < 4 or device.type == "mps" else torch.float64


def has_very_long_rows(operands: Operands, options: Options) -> bool:
    """Return whether a query may see more keys than the tensor cores can add up. A cache counts as full."""
    keys = most_keys_seen(operands, options)
    is_self_attention = operands.cu_seqlens_k is not None and operands.k.shape[1] == operands.q.shape[1]
    if is_self_attention and not options.batch_invariant and operands.key_indices is None:
        keys = minimum(keys, _most_queries(operands, options))
    return keys > longest_accurate_sum(operands.q.dtype)


def has_very_long_sums(operands: Operands, options: Options, kv_outer: bool, heads: int) -> bool:
    """As `has_very_long_rows` or, if `kv_outer`, the same of the queries that see a key in so many heads together."""
    if not kv_outer:
        return has_very_long_rows(operands, options)
    queries = _most_queries(operands, options)
    if UNBOUNDED not in (options.left, options.right) and not options.sink_tokens:
        queries = minimum(queries, options.left + options.right + 1)
    return queries * heads > longest_accurate_sum(operands.q.dtype)


def _most_queries(operands: Operands, options: Options) -> int:
    queries = operands.q.shape[1]
    return queries if operands.cu_seqlens_q is None else minimum(queries, options.max_queries or queries)


def out_strides(operands: Operands, options: Options) -> tuple[int, ...]:
    """Return the strides of the forward pass's output, which is dense."""
    sizes = dict(zip("blhd", operands.out_shape, strict=True))
    strides = contiguous_strides(tuple([sizes[axis] for axis in options.out_order + "d"]))
    return (*[strides[options.out_order.index(axis)] for axis in "blh"], 1)


def stats_planes(options: Options, keep_stats: bool) -> int:
    return 2 * keep_stats + options.max_scores


def has_mask(operands: Operands, options: Options) -> bool:
    """Return whether a tensor, a function or a block mask hides keys, beyond the rules of position."""
    return operands.mask is not None or options.has_mask_function


def has_additive_mask(operands: Operands) -> bool:
    return operands.mask is not None and operands.mask.dtype != torch.bool


def goes_by_depth(operands: Operands, options: Options) -> bool:
    """Return whether the mask may be a draft tree, and a rule or ALiBi would tell a node's depth from its slot."""
    counts_positions = options.left != UNBOUNDED or options.chunk > 0 or operands.alibi_slopes is not None
    return counts_positions and (options.mask_of_new_keys or options.draft_tree)


def scale_before_tanh(options: Options) -> float:
    """With a softcap. It is kept finite in fp32, or a score of zero would become NaN."""
    return max(-LARGEST_FP32, min(options.scale / options.softcap, LARGEST_FP32))


def needs_true_scores(operands: Operands, options: Options) -> bool:
    """Return whether the kernels scale the scores first.

    Otherwise the exponent does, and ALiBi's slopes are divided by it.
    """
    if operands.bias is not None or options.score_mod or has_additive_mask(operands):
        return True
    if operands.alibi_slopes is None:
        return False
    descaled = operands.q_descale is not None or operands.k_descale is not None
    return descaled or options.softcap > 0 or not SMALLEST_DIVISOR <= options.scale <= math.log(2)


def split_scale(operands: Operands, options: Options) -> tuple[float | None, float]:
    """Return the kernels' `pre_scale` and `softmax_scale`: see `ScoreParams`."""
    scale, true_scores = options.scale, needs_true_scores(operands, options)
    if options.softcap:
        return scale_before_tanh(options), 1.0 if true_scores else options.softcap
    if true_scores or abs(scale) < TINY:
        return scale, 1.0
    return -1.0 if scale < 0 else None, abs(scale)


def listed_keys(operands: Operands, options: Options) -> int:
    """Return how many keys each list of `key_indices` has room for."""
    return operands.key_indices.shape[3] * options.key_block


def most_keys_seen(operands: Operands, options: Options) -> int:
    if operands.key_indices is not None:  # A key may be listed many times.
        return listed_keys(operands, options)
    if options.left == UNBOUNDED or options.right == UNBOUNDED:
        return operands.key_positions
    return minimum(operands.key_positions, options.left + options.right + options.sink_tokens + 1)
