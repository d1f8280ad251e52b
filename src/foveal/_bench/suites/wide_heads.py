"""Head dims above 256, as in Gemma 4's global layers and in the VAEs of image models."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ..._attention import attention
from .. import Case, Unavailable
from ..attention import Attend, Shape, both_cases, efficient, ours
from ..case import required
from . import suite

MODELS = (
    ("Gemma 4", Shape(1, 8192, 32, 512, causal=True, kv_heads=4)),
    ("Gemma 4", Shape(4, 2048, 16, 512, causal=True, kv_heads=2)),
    ("a VAE", Shape(1, 16384, 1, 512)),
    ("a VAE", Shape(4, 4096, 1, 512, dtype=torch.float16)),
    ("8 heads", Shape(1, 8192, 8, 512)),
)
DIMS, LENGTHS, TOKENS, HEADS = (320, 384, 512), (1024, 4096), 8192, 8


@suite("wide-heads")
def wide_heads_cases(device: torch.device) -> Iterator[Case]:
    """Dims 320 to 512, each pass, beside PyTorch's efficient kernel, eager attention and FFPA."""
    attends: dict[str, Attend] = {
        "foveal": attention,
        "foveal triton": ours("triton"),
        "PyTorch efficient": partial(_with_repeated_heads, efficient),
        "eager": partial(_with_repeated_heads, eager),
        "FFPA": partial(_ffpa, "triton"),
        "FFPA CuTe": partial(_ffpa, "cutedsl"),
    }
    for name, shape in MODELS:
        yield from both_cases(shape, attends, device, group="models", label=f"{name} {shape.label}")
    for dim, length, causal in itertools.product(DIMS, LENGTHS, (False, True)):
        yield from both_cases(Shape(TOKENS // length, length, HEADS, dim, causal), attends, device, group="dims")


def eager(q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> Tensor:
    """Two matrix products and a softmax, in the inputs' dtype."""
    scores = (q.transpose(1, 2) * q.shape[3] ** -0.5) @ k.permute(0, 2, 3, 1)
    if causal:
        scores += torch.full(scores.shape[2:], -torch.inf, dtype=q.dtype, device=q.device).triu_(1)
    return (scores.softmax(3) @ v.transpose(1, 2)).transpose(1, 2)


def _with_repeated_heads(attend: Attend, q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> Tensor:
    """For a peer without grouped heads, repeat K and V as transformers does."""
    k, v = (tensor[:, :, :, None].expand(-1, -1, -1, q.shape[2] // k.shape[2], -1).flatten(2, 3) for tensor in (k, v))
    return attend(q, k, v, causal=causal)


def _ffpa(backend: str, q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> Tensor:
    """FFPA's public function. Unless FFPA_FORCE_NO_SDPA_FALLBACK=1, it may hand a call to PyTorch."""
    function = required("ffpa_attn", "ffpa-attn").ffpa_attn_func
    if backend == "cutedsl" and q.shape[3] != 512:
        raise Unavailable("it is timed at dim 512 only")
    heads_first = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return function(*heads_first, is_causal=causal, enable_gqa=True, backend=backend).transpose(1, 2)
