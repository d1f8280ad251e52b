"""What the Hopper kernels can run."""

from collections.abc import Iterator

import torch

from ...._runtime import Buffer, Device, gcd, maximum, triton_unsupported_reasons
from ...heuristics import (
    decodes_in_full_waves,
    decodes_many_narrow_heads,
    decoding_rows,
    is_dense_decoding,
    is_small_decoding,
)
from ...mods.functions import subroutines_of
from ...problem import (
    FP8,
    AttentionProblem,
    BackwardInputs,
    Operands,
    Options,
    Tangents,
    has_very_long_rows,
)
from ..backend import CHOSEN_KEYS, EVERY_FEATURE, AttentionBackend, Pass, kernel_stats_units
from ..triton.support import TRITON

MAX_DIM = 256  # Wider heads have a forward kernel of their own: see latent.py.
MAX_WIDE_DIM, WIDE_V_DIMS = 576, range(129, 513)
LATENT_DIMS = (576, 512), (512, 512)
MAX_JVP_DIM = 128
# What a call with chosen keys may have. Its table of pages settles all that goes by position: see one_token_pages.py.
_AS_PAGES = CHOSEN_KEYS | {
    "cu_seqlens_q", "cu_seqlens_k", "q_lengths", "k_lengths", "k_start", "page_table", "cache_rows",
    "lengths_exceed_cache", "left", "right", "sink_tokens", "chunk", "top_left",
    "softcap", "sink_logits", "max_scores", "deterministic",
}  # fmt: skip


def _limits(call: AttentionProblem, device: Device) -> Iterator[str]:
    if device.capability != 90 or device.interpreted:
        yield f"needs a Hopper GPU such as the H100, and the tensors are on {device.name}"
        return
    yield from triton_unsupported_reasons(device)
    q, k, v = call.operands[:3]
    if q.dtype not in (torch.float16, torch.bfloat16, FP8):
        yield f"takes fp16, bf16 and fp8, not {q.dtype}"
    elif q.dtype == FP8 and call.operands.page_table is not None:
        yield "takes fp8 queries only without pages"
    if call.operands.key_indices is not None:
        yield from _limits_of_chosen_keys(call)
    if is_wide(call.operands):
        yield from _limits_of_wide_heads(call.operands)
    if unaligned := [name for name, tensor in zip("qkv", (q, k, v), strict=True) if not is_mappable(tensor)]:
        yield f"needs dense rows that start and end on multiples of 16 bytes, unlike {' and '.join(unaligned)}"
    if subroutines := subroutines_of(*call[:2]):  # With a call in it, a kernel's warps cannot trade registers.
        yield f"takes no function with an fp64 {' or '.join(subroutines)}"


def _limits_of_wide_heads(operands: Operands) -> Iterator[str]:
    q, k, v = operands[:3]
    if q.shape[3] > MAX_WIDE_DIM or not WIDE_V_DIMS.start <= v.shape[3] < WIDE_V_DIMS.stop:
        yield (
            f"takes head dims up to {MAX_DIM}, or up to {MAX_WIDE_DIM} with a V of {WIDE_V_DIMS[0]} to "
            f"{WIDE_V_DIMS[-1]}, not {q.shape[3]} / {v.shape[3]}"
        )
    elif q.dtype == FP8 or (k.dtype == FP8 and not is_latent(operands)):
        yield f"takes fp8 above head dim {MAX_DIM} only as a latent cache, with queries of 16 bits"


def _limits_of_chosen_keys(call: AttentionProblem) -> Iterator[str]:
    q = call.operands.q
    if not is_latent(call.operands) or call.operands.key_indices.shape[2] != 1:
        yield "takes key_indices only over a latent of 576 / 512 or 512 / 512, with one list for all heads"
    if others := sorted(call.features - _AS_PAGES):
        yield f"does not take key_indices together with {' or '.join(others)}"
    if q.shape[0] > 1 and q.shape[1] > 1 and q.strides[0] != q.shape[1] * q.strides[1]:
        yield "takes key_indices only if all the queries of the batch are equally far apart"


def _priority(call: AttentionProblem, device: Device) -> int:
    """Only the Triton kernels decode fp8 queries with packed heads."""
    operands, options, _ = call
    if call.has_no_scores or (operands.q.dtype == FP8 and decoding_rows(operands, options)):
        return -1
    return 2 if call.trains or _forward_pays(operands, options, device) else -1


def _forward_pays(operands: Operands, options: Options, device: Device) -> bool:
    """Only persistent kernels can leave a margin."""
    return options.sm_margin > 0 or not _needs_no_work_table(operands, options, device)


def _needs_no_work_table(operands: Operands, options: Options, device: Device) -> bool:
    """Return whether a fixed division of the work serves as well. The Triton kernels then save a launch."""
    if operands.k.dtype == FP8 or is_latent(operands):
        return False
    if is_small_decoding(operands, options) or decodes_in_full_waves(operands, options, device.multiprocessors):
        return True
    if decodes_many_narrow_heads(operands, options, device.multiprocessors):
        return True
    return (
        is_dense_decoding(operands, options) and 2 * operands.sequences * operands.k.shape[2] <= device.multiprocessors
    )


def _suits_model(operands: Operands, device: Device) -> bool:
    """Return whether these kernels take this dtype and these dims in training, in prefill and in decoding alike."""
    dims = operands.q.shape[3], operands.v.shape[3]
    fits = dims == (576, 512) or all(dim <= MAX_DIM and dim % 8 == 0 for dim in dims)
    return device.capability == 90 and operands.q.dtype.itemsize == 2 and fits and operands.key_indices is None


def _takes_backward(operands: Operands, options: Options, inputs: BackwardInputs, bias_grad: bool) -> bool:
    if operands.key_indices is not None:  # That kernel adds atomically, and sums a whole list on the tensor cores.
        takes = not (options.deterministic or has_very_long_rows(operands, options))
        return takes and is_mappable(inputs.dout) and operands.k.shape[0] * operands.k.shape[1] < 2**31
    return not is_wide(operands) and is_mappable(inputs.dout)


def _takes_jvp(operands: Operands, options: Options, tangents: Tangents) -> bool:
    """Whether the forward-mode kernel has the registers for a call of this backend, and can load its tangents."""
    if not AttentionProblem(operands, options).features.isdisjoint(
        ("bias", "mask", "softcap", "score_mod", "dropout_p")
    ):
        return False
    fits = max(operands.q.shape[3], operands.v.shape[3]) <= MAX_JVP_DIM and not has_very_long_rows(operands, options)
    return fits and all(map(is_mappable, tangents[:3]))


def is_wide(operands: Operands) -> bool:
    return max(operands.k.shape[3], operands.v.shape[3]) > MAX_DIM


def is_latent(operands: Operands) -> bool:
    """Return whether the values are the first 512 channels of the keys, as in MLA's cache and in DeepSeek-V4's."""
    k, v = operands.k, operands.v
    return (k.shape[3], v.shape[3]) in LATENT_DIMS and k.dtype.itemsize <= 2 and k.starts_with(v)


def is_mappable(tensor: Buffer) -> bool:
    """Return whether the TMA unit can move the tensor's rows. A sequence's offset must fit in one 32-bit coordinate."""
    (batch, length), (batch_stride, row_stride) = tensor.shape[:2], tensor.strides[:2]
    steps = (batch * batch_stride + length * row_stride) // maximum(gcd(batch_stride, row_stride), 1)
    return tensor.has_aligned_rows and steps < 2**31 - 1 and row_stride < 2**34


HOPPER = AttentionBackend(
    name="hopper",
    module=f"{__package__}.plans",
    launches_kernels=True,
    features=EVERY_FEATURE | CHOSEN_KEYS,
    limits=_limits,
    priority=_priority,
    passes={
        "forward": Pass(pays=_forward_pays),
        "backward": Pass(_takes_backward),
        "jvp": Pass(_takes_jvp),
    },
    fallback=TRITON,
    stats_units=kernel_stats_units,
    suits_model=_suits_model,
)
