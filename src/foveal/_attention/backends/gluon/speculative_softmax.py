"""A softmax step that does not update row_max.

Any row_max will do that keeps P in range, and that of a work tile's first block nearly always does. So later blocks
take their exponentials at once, with no maximum, no shuffles and no rescaling of O, which halves the softmax's cost.
If P overflows, the rows concerned raise their row_max, and the work is redone. The other rows repeat the same
arithmetic, so a row's bits never depend on another row's scores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.scores import LOG2E, Scales
from ...common.softmax import SoftmaxState, exact_scale_log2

LOWEST = gl.constexpr(-3.4028234663852886e38)
OVERFLOW = gl.constexpr(256.0)  # an exponent


@gluon.jit
def per_row(factor: gl.tensor, chunk: gl.tensor) -> gl.tensor:
    """Reshape an (M,) vector to (M, 1), in the layout that broadcasts against `chunk`."""
    return gl.convert_layout(factor, gl.SliceLayout(1, chunk.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def speculative_exp(scores: gl.tensor, softmax: SoftmaxState, scales: Scales, cfg: gl.constexpr) -> gl.tensor:
    """Return the (M, N) unnormalised P under the old row_max. If a row has none yet, any visible score overflows."""
    scale_log2, shift = scales.softmax_scale * LOG2E, gl.maximum(softmax.shift, LOWEST)
    if cfg.fused_exp:
        return gl.exp2(gl.fma(scores, exact_scale_log2(softmax.row_max, scale_log2)[:, None], (shift * -1.0)[:, None]))
    else:
        offset = gl.where(softmax.shift == float("-inf"), OVERFLOW, cfg.max_offset)
        return gl.exp2(gl.fma(scores - shift[:, None], scale_log2, offset[:, None]))


@gluon.jit
def _add_in_order(total: gl.tensor, p: gl.tensor) -> gl.tensor:
    """Add each 8 columns of `p` to the (M, 8) `total`, which may be None, from left to right."""
    if p.shape[1] == 8:
        return p if total is None else total + p
    else:
        left, right = p.reshape(p.shape[0], 2, p.shape[1] // 2).permute(0, 2, 1).split()
        return _add_in_order(_add_in_order(total, left), right)


@gluon.jit
def thread_row_sums(p: gl.tensor) -> gl.tensor:
    """Sum (M, N) to (M, 4), one part for each thread of a row's quad. This needs no shuffle.

    Triton 3.9's `sum` adds in a tree, whose additions wait for exponentials that have only just been issued.
    """
    return gl.sum(_add_in_order(None, p).reshape(p.shape[0], 4, 2), 2)


@gluon.jit
def add_row_sums(softmax: SoftmaxState, partial_row_sum: gl.tensor) -> SoftmaxState:
    """Reduce (M, 4) partial sums across their threads, and add them to the state."""
    row_sum = gl.convert_layout(gl.sum(partial_row_sum, 1), softmax.row_sum.type.layout, assert_trivial=True)
    return SoftmaxState(softmax.row_max, softmax.shift, softmax.row_sum + row_sum)


@gluon.jit
def raise_row_max(
    block_max: gl.tensor, rows: gl.tensor, softmax: SoftmaxState, scales: Scales, cfg: gl.constexpr
) -> gl.tuple:
    """Update row_max in the `rows` that are true. Return the factor for O, and the state. Every vector is (M,)."""
    row_max = gl.where(rows, gl.maximum(softmax.row_max, block_max), softmax.row_max)
    scale_log2 = scales.softmax_scale * LOG2E
    shift = row_max * exact_scale_log2(row_max, scale_log2) - cfg.max_offset if cfg.fused_exp else row_max
    shift = gl.where(rows, shift, softmax.shift)
    gap = softmax.shift - shift
    rescale = gl.where(rows, gl.exp2(gap if cfg.fused_exp else gap * scale_log2), 1.0)
    return rescale, SoftmaxState(row_max, shift, softmax.row_sum * rescale)
