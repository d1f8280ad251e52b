"""Calls as models make them: short and long, with windows, packing, key masks and learned biases.

Each is timed in both passes, beside every peer that computes the same thing.
"""

import itertools
import math
import random
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..._attention import Packed, Padded, attention
from .. import REFERENCE, Case, Recorded, Unavailable, backward, close
from ..attention import BACKWARD_COST, Attend, Shape, cudnn, efficient, fa3, flash, ours, pytorch
from . import suite

EAGER_SCORES = 1 << 30  # Beyond this many, a tensor of scores or a dense mask takes gigabytes.
BLOCK = 64
TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 1e-3}  # Eager attention rounds its scores.


class Workload(NamedTuple):
    """A call of attention. A mask and packing give the sequences lengths between `shortest` and `shape.keys`."""

    name: str
    shape: Shape
    window: int = 0  # the keys seen before a query and, unless the call is causal, after it
    packed: bool = False
    mask: Literal["", "key mask", "additive key mask", "additive square mask"] = ""
    shortest: int = 1
    bias: Literal["", "shared bias", "own bias"] = ""  # learned, so its gradient is timed too
    blocks: float = 0  # the share of the blocks of 64 x 64 that a block mask leaves
    beside: tuple[str, ...] = ()  # backends that are timed too, to show whether the default is the best
    recorded: tuple[Recorded, ...] = ()  # a peer's forward and backward pass

    @property
    def label(self) -> str:
        window, blocks = self.window and f"window {self.window}", self.blocks and f"{self.blocks:.0%} of the blocks"
        parts = self.name, self.shape.label, window, self.packed and "packed", self.mask, self.bias, blocks
        return " ".join(part for part in parts if part)

    @property
    def bounds(self) -> tuple[int, int] | None:
        return (self.window, 0 if self.shape.causal else self.window) if self.window else None

    @property
    def scores(self) -> int:
        return self.shape.batch * self.shape.heads * self.shape.length * self.shape.keys


FP32 = torch.float32
OTHERS = "hopper", "triton", "ampere"
VSA = Recorded("VSA", 1299), Recorded("VSA", 5286)
MODEL_CALLS = [
    Workload("Swin", Shape(4096, 49, 3, 32), bias="shared bias", beside=("triton",)),
    Workload("triangle", Shape(384, 384, 4, 32), mask="key mask", shortest=360, bias="shared bias", beside=OTHERS),
    Workload("pair bias", Shape(16, 384, 16, 48, dtype=FP32), bias="shared bias", beside=("ampere",)),
    Workload("T5", Shape(32, 512, 12, 64), bias="shared bias"),
    Workload("SAM", Shape(100, 196, 16, 80), bias="own bias"),
    Workload("temporal", Shape(8192, 16, 8, 40), beside=("triton",)),
    Workload("tabular", Shape(8192, 24, 8, 16, dtype=FP32), beside=("ampere",)),
    Workload("MiniLM", Shape(2048, 60, 12, 32), packed=True, shortest=6, beside=("triton",)),
    Workload("short prompts", Shape(1024, 120, 16, 128, True, kv_heads=8), packed=True, shortest=8, beside=OTHERS),
    Workload("gpt-oss", Shape(1, 8192, 64, 64, True, kv_heads=8), window=127, beside=OTHERS),
    Workload("ModernBERT", Shape(64, 1000, 12, 64), window=64, packed=True, shortest=100, beside=OTHERS),
    Workload("Gemma", Shape(1, 8192, 16, 256, True, kv_heads=8), window=511),
    Workload("Perceiver", Shape(2, 64, 16, 96, kv_length=32768)),
    Workload("SDXL", Shape(4, 4096, 10, 64, kv_length=77), beside=OTHERS),
    Workload("Wan", Shape(1, 32760, 12, 128, kv_length=512)),
    Workload("Stable Diffusion", Shape(2, 4096, 8, 40)),
    Workload("SigLIP", Shape(32, 729, 16, 72)),
    Workload("ViT", Shape(64, 197, 12, 64, dtype=FP32), beside=("triton", "ampere")),
    Workload("HunyuanVideo", Shape(1, 16640, 24, 128), mask="key mask", shortest=16400),
    Workload("BERT", Shape(64, 512, 12, 64), mask="key mask", shortest=150),
    Workload("BERT", Shape(64, 512, 12, 64), mask="additive key mask", shortest=150),
    Workload("BERT", Shape(64, 512, 12, 64), mask="additive square mask", shortest=150),
    Workload("video", Shape(1, 32768, 12, 128), blocks=0.1, beside=("triton",), recorded=VSA),
]


@suite("model-calls")
def model_call_cases(device: torch.device) -> Iterator[Case]:
    """The attention calls of real models, beside every peer that can run each."""
    return cases_of(MODEL_CALLS, device)


DRAWS = 36
LENGTHS = 8, 30_000
DIMS = 16, 32, 40, 48, 64, 64, 64, 72, 80, 96, 128, 128, 128, 160, 192, 256
ELEMENTS = 1 << 22, 1 << 25  # of Q or K: enough to fill a GPU, and at most about a millisecond of its bandwidth
MOST_FLOPS = 4e12


@suite("random", seeded=True)
def random_cases(device: torch.device, seed: int = 0) -> Iterator[Case]:
    """Calls drawn at random from what models use; --seed draws others."""
    return cases_of(drawn(seed), device)


def drawn(seed: int) -> list[Workload]:
    draws = random.Random(seed)
    affordable = filter(_is_affordable, (_draw(draws) for _ in itertools.count()))
    return [call._replace(name=f"{n}:") for n, call in enumerate(itertools.islice(affordable, DRAWS), 1)]


def _draw(draws: random.Random) -> Workload:
    def spread(low: int, high: int) -> int:
        return round(math.exp(draws.uniform(math.log(low), math.log(high))))

    kind = draws.choices(("plain", "cross", "window", "packed", "mask", "bias"), (3, 2, 2, 2, 2, 2))[0]
    dtype = draws.choices((torch.bfloat16, torch.float16, FP32), (6, 2, 0 if kind in ("window", "packed") else 1))[0]
    length, dim = spread(*LENGTHS), draws.choice(DIMS)
    keys = spread(*LENGTHS) if kind == "cross" else length
    group = 1 if kind in ("mask", "bias") else draws.choice((1, 1, 1, 2, 4, 8))
    heads = group * spread(1, 32 // group)
    batch = max(spread(*ELEMENTS) // (max(length, keys) * heads * dim), 1)
    causal = kind in ("plain", "window", "packed") and draws.random() < 0.5
    call = Workload("", Shape(batch, length, heads, dim, causal, heads // group, keys, dtype=dtype))
    if kind == "window":
        return call._replace(window=spread(4, max(length // 4, 4)))
    if kind == "bias":
        return call._replace(bias=draws.choice(("shared bias", "shared bias", "own bias")))
    call = call._replace(shortest=math.ceil(draws.uniform(0.1, 0.9) * keys), packed=kind == "packed")
    masks: Any = "key mask", "additive key mask", "additive square mask"
    return call._replace(mask=draws.choice(masks)) if kind == "mask" else call


def _is_affordable(call: Workload) -> bool:
    is_quadratic = call.bias or call.mask == "additive square mask"
    slowness = 8 if call.shape.dtype == FP32 else 1
    return call.shape.flops * slowness <= MOST_FLOPS and not (is_quadratic and call.scores > EAGER_SCORES // 2)


def cases_of(calls: Iterable[Workload], device: torch.device) -> Iterator[Case]:
    """Both passes share one table, so that its mean is over all of them."""
    for call in calls:
        check = partial(close, tolerance=TOLERANCES[call.shape.dtype])
        is_dense = not (call.window or call.packed or call.mask or call.blocks)
        for index, (name, cost) in enumerate((("forward", 1), ("backward", BACKWARD_COST))):
            implementations = partial(_implementations, call, name == "backward", device)
            flops, recorded = is_dense * cost * call.shape.flops, call.recorded[index : index + 1]
            yield Case(f"{call.label}, {name}", implementations, flops=flops, check=check, recorded=recorded)


def _implementations(call: Workload, is_backward: bool, device: torch.device) -> dict[str, Any]:
    shape, draws = call.shape, random.Random(0)
    inputs, dout = shape.inputs(device), shape.incoming(device)
    lengths = [draws.randint(call.shortest, shape.keys) for _ in range(shape.batch)]
    if call.packed:
        *inputs, dout = (tensor.flatten(0, 1)[: sum(lengths)].clone() for tensor in (*inputs, dout))
    if call.bias:
        sizes = shape.batch if call.bias == "own bias" else 1, shape.heads, shape.length, shape.keys
        inputs.append(torch.randn(sizes, dtype=shape.dtype, device=device))
    options, peers = (_with_blocks if call.blocks else _packed if call.packed else _dense)(call, lengths, device)
    options["window"] = call.bounds

    def given(attend: Attend, **options: Any) -> Attend:
        attend = partial(attend, causal=shape.causal, **options)
        return (lambda q, k, v, bias: attend(q, k, v, bias=bias)) if call.bias else attend

    attends = {"foveal": given(attention, **options)}
    attends |= {f"foveal {backend}": given(ours(backend), **options) for backend in call.beside}
    if call.mask:
        padded = Padded(k_lengths=torch.tensor(lengths, dtype=torch.int32, device=device))
        attends["foveal Padded"] = given(attention, sequences=padded)
    attends |= {name: given(attend) for name, attend in peers.items()}
    return {
        name: backward(attend, inputs, dout) if is_backward else partial(attend, *inputs)
        for name, attend in attends.items()
    }


def _dense(call: Workload, lengths: list[int], device: torch.device) -> tuple[dict[str, Any], dict[str, Attend]]:
    """Return foveal's options, and the peers."""
    shape, options, hidden = call.shape, {}, None
    peers: dict[str, Attend] = {"PyTorch efficient": efficient, "cuDNN": cudnn, "PyTorch": pytorch, "eager": _eager}
    if call.mask:
        visible = (torch.arange(shape.keys) < torch.tensor(lengths)[:, None])[:, None, None].to(device)
        rows = shape.length if call.mask == "additive square mask" else 1
        hidden = _additive(visible, shape.dtype).repeat(1, 1, rows, 1)
        options = {"mask": visible} if call.mask == "key mask" else {"bias": hidden}
    elif call.window and shape.length * shape.keys <= EAGER_SCORES // 64:
        visible = torch.ones(shape.length, shape.keys, dtype=torch.bool, device=device).triu(-call.window)
        hidden = _additive(visible.tril(0 if shape.causal else call.window), shape.dtype)
    elif call.window:
        peers = {}
    if hidden is not None:
        peers = {name: partial(_masked, attend, hidden) for name, attend in peers.items()}
    if call.window:
        peers["PyTorch flash"] = partial(_flash_operator, packing=(None, None, shape.length, shape.keys), call=call)
    elif not (call.mask or call.bias):
        peers["PyTorch flash"] = flash
    if not (call.mask or call.bias):
        peers["FlashAttention-3"] = partial(_fa3, packing=(), call=call)
    return options, peers


def _packed(call: Workload, lengths: list[int], device: torch.device) -> tuple[dict[str, Any], dict[str, Attend]]:
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    packing = offsets, offsets, max(lengths), max(lengths)
    peers: dict[str, Attend] = {
        "PyTorch flash": partial(_flash_operator, packing=packing, call=call),
        "FlashAttention-3": partial(_fa3, packing=packing, call=call),
    }
    return {"sequences": Packed(offsets, max_seqlen_q=max(lengths), max_seqlen_k=max(lengths))}, peers


def _with_blocks(call: Workload, _: list[int], device: torch.device) -> tuple[dict[str, Any], dict[str, Attend]]:
    from torch.nn.attention.flex_attention import BlockMask

    shape = call.shape
    order = torch.rand(1, shape.heads, shape.length // BLOCK, shape.keys // BLOCK, device=device).argsort(-1).int()
    counts = torch.full_like(order[..., 0], math.ceil(call.blocks * order.shape[-1]))
    block_mask = BlockMask.from_kv_blocks(counts * 0, order, counts, order, BLOCK_SIZE=BLOCK)
    return {"block_mask": block_mask}, {REFERENCE: partial(attention, block_mask=block_mask, backend="torch")}


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, 0, -math.inf).to(dtype)


def _masked(attend: Attend, hidden: Tensor, q: Tensor, k: Tensor, v: Tensor, causal: bool, bias: Any = None) -> Tensor:
    """Give a peer an additive mask, which holds the causal rule too. With a bias, it must take their sum."""
    return attend(q, k, v, bias=hidden if bias is None else bias + hidden)


def _eager(q: Tensor, k: Tensor, v: Tensor, causal: bool = False, bias: Any = None) -> Tensor:
    """Attend as a model's own code does: with two products and a softmax, in the inputs' dtype."""
    if math.prod(q.shape[:3]) * k.shape[1] > EAGER_SCORES:
        raise Unavailable("its scores would take gigabytes")
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    scores = (q * q.shape[3] ** -0.5) @ k.mT
    if causal:
        bias = scores.new_full(scores.shape[2:], -math.inf).triu(1)
    return ((scores if bias is None else scores + bias).softmax(-1) @ v).transpose(1, 2)


def _flash_operator(q: Tensor, k: Tensor, v: Tensor, causal: bool, packing: tuple[Any, ...], call: Workload) -> Tensor:
    """Run PyTorch's FlashAttention-2, whose windows and packing `scaled_dot_product_attention` does not offer."""
    if not q.is_cuda:
        raise Unavailable("needs a GPU")
    left, right = call.bounds or (None, None)
    arguments = q, k, v, *packing, 0.0, causal, False
    return torch.ops.aten._flash_attention_forward(*arguments, window_size_left=left, window_size_right=right)[0]


def _fa3(q: Tensor, k: Tensor, v: Tensor, causal: bool, packing: tuple[Any, ...], call: Workload) -> Tensor:
    if q.dtype != torch.bfloat16:  # Builds often leave the others out, and a kernel that is missing ends the process.
        raise Unavailable("is run only in bf16")
    return fa3(q, k, v, *packing, causal=causal, window=call.bounds)
