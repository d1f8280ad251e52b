"""One list of cases for every backend.

A variant is what a kernel is compiled for, which takes seconds, so the variants are few: a covering array, in which
every two features meet. Sizes cost nothing to vary. Each variant keeps to lengths of one divisibility, so that all
its sizes share its kernels.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

import foveal
from foveal.testing import offsets_of, paged_cache, random_qkv

from .targets import FP8

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FEATURES = (
    "causal", "window", "sink_tokens", "chunk", "mask", "bias", "softcap", "alibi", "sink_logits", "dropout",
    "deterministic",
)  # fmt: skip


@dataclass(frozen=True)
class Variant:
    name: str
    dtype: torch.dtype
    dim: int
    layout: str = "dense"  # or packed, padded, paged, paged_packed
    features: str = ""
    v_dim: int | None = None
    group: int = 2  # query heads for each key head
    mask_axes: str = "bhqk"  # those that do not broadcast
    bias_axes: str = "hqk"
    aligned: bool = False  # lengths are multiples of 16, and not odd
    fp8_cache: bool = False
    page_size: int = 16
    key_block: int = 0  # if not 0, there are `key_indices`
    shared_list: bool = True  # among the KV heads
    latent: bool = False  # V is a view of K

    def has(self, feature):
        assert feature in FEATURES
        return feature in self.features.split()

    @property
    def trains(self):
        return self.dtype != FP8 and not self.fp8_cache and not self.layout.startswith("paged")

    @property
    def takes_any_length(self):
        """Whether its kernels are the same, whatever the lengths divide by."""
        return self.dim % 16 == 0 and not (self.has("mask") or self.has("bias"))

    def suits(self, target):
        """Whether the Gluon backend of this target runs it."""
        dims = self.dim, self.v_dim or self.dim
        if target.backend == "ampere":
            return max(dims) * self.dtype.itemsize <= 512 and self.dtype != FP8 and self.trains
        moved_whole = all(dim <= 256 and dim * self.dtype.itemsize % 16 == 0 for dim in dims)
        return moved_whole and self.dtype.itemsize < 4 and not (self.dtype == FP8 and self.layout.startswith("paged"))


# fmt: off
PLAIN = (
    Variant("plain64", BF16, 64),
    Variant("plain128", BF16, 128, group=1),
    Variant("plain192", FP16, 192),
    Variant("causal64", BF16, 64, "dense", "causal", group=1),
    Variant("causal96", FP16, 96, "padded", "causal"),
    Variant("causal128", BF16, 128, "packed", "causal"),
    Variant("causal192x128", BF16, 192, "dense", "causal deterministic", v_dim=128),
    Variant("causal256", BF16, 256, "dense", "causal"),
    Variant("causal576x512", BF16, 576, "dense", "causal", v_dim=512),
)
COVERING = (
    Variant("cover0", FP16, 64, "dense", "window chunk mask softcap dropout deterministic", mask_axes="bqk"),
    Variant("cover1", BF16, 128, "dense", "causal mask bias sink_logits dropout", mask_axes="hqk", aligned=True),
    Variant("cover2", BF16, 80, "dense", "window sink_tokens alibi", group=1),
    Variant("cover3", BF16, 128, "packed", "causal softcap alibi sink_logits deterministic"),
    Variant("cover4", FP16, 40, "packed", "window sink_tokens alibi dropout"),
    Variant("cover5", BF16, 64, "packed", "chunk mask bias", mask_axes="qk", bias_axes="hk", v_dim=128),
    Variant("cover6", FP16, 64, "padded", "causal window sink_tokens chunk mask bias softcap alibi", mask_axes="bk"),
    Variant("cover7", BF16, 8, "padded", "window sink_tokens chunk bias sink_logits dropout deterministic",
            bias_axes="bqk", group=1),
)
RESHAPED = (  # for each of which the Hopper kernels take a shape of their own
    Variant("dropout128", BF16, 128, "dense", "causal dropout"),
    Variant("dropout256", BF16, 256, "dense", "dropout"),
    Variant("capped64x128", FP16, 64, "padded", "causal softcap", v_dim=128),
    Variant("bias256", FP16, 256, "padded", "causal bias", bias_axes="bhqk", aligned=True),
    Variant("staged256", FP16, 256, "dense", "causal bias", bias_axes="bhqk", aligned=True),
    Variant("bias160", BF16, 160, "dense", "window sink_tokens bias", aligned=True),
)
WIDE = (
    Variant("fp32", FP32, 64, "dense", "mask bias softcap sink_logits dropout", bias_axes="bhqk"),
    Variant("fp32ragged", FP32, 32, "packed", "causal window sink_tokens chunk alibi deterministic", v_dim=16),
    Variant("odd111", FP16, 111, "padded", "bias", v_dim=59, bias_axes="q"),
)
FORWARD_ONLY = (
    Variant("fp8", FP8, 128, "dense", "causal"),
    Variant("fp8packed", FP8, 64, "packed", "window sink_tokens softcap sink_logits dropout"),
    Variant("fp8padded", FP8, 256, "padded", "chunk mask bias alibi", aligned=True),
    Variant("fp8cache", BF16, 128, "paged", "causal softcap sink_logits", fp8_cache=True),
    Variant("pages1", FP16, 64, "paged", "window sink_tokens mask alibi dropout", page_size=1),
    Variant("pages5", BF16, 96, "paged_packed", "causal chunk bias", bias_axes="hk", page_size=5),
)
WIDE_HEADS = (  # They have kernels of their own: see test_wide_heads.py.
    Variant("wide512", BF16, 512, "dense", "causal"),
    Variant("wide_same", BF16, 512, "dense", "window sink_logits", latent=True),
    Variant("wide_packed", FP16, 328, "packed", "causal window sink_tokens alibi sink_logits", v_dim=264, group=1),
    Variant("wide_rules", BF16, 264, "padded", "chunk mask bias softcap dropout", v_dim=400, mask_axes="bqk"),
    Variant("wide_fp32", FP32, 260, "dense", "causal", v_dim=40),
    Variant("wide_pages", BF16, 512, "paged_packed", "causal window"),
)
CHOSEN = (  # They have kernels of their own, whose cost goes by the queries: see test_chosen_keys.py.
    Variant("tokens", BF16, 64, "dense", "", key_block=1),
    Variant("latent", BF16, 576, "dense", "causal", v_dim=512, group=64, key_block=1, latent=True),
    Variant("same512", BF16, 512, "packed", "causal sink_logits", group=128, key_block=1, latent=True),
    Variant("runs", BF16, 256, "padded", "causal", group=12, key_block=4),
    Variant("blocks", BF16, 128, "packed", "causal", group=16, key_block=128, shared_list=False),
    Variant("rules", FP16, 40, "padded", "window sink_tokens chunk mask softcap alibi sink_logits dropout", group=3,
            key_block=3, shared_list=False),
    Variant("grids", FP32, 32, "packed", "mask bias deterministic", v_dim=16, key_block=1, shared_list=False),
    Variant("pages", FP16, 96, "paged", "causal window mask bias", v_dim=64, bias_axes="bhq", group=1, key_block=2,
            page_size=5, latent=True),
    Variant("fp8pages", BF16, 128, "paged_packed", "causal sink_logits", fp8_cache=True, key_block=1),
)
# fmt: on
VARIANTS = (*PLAIN, *COVERING, *RESHAPED, *WIDE, *FORWARD_ONLY)


class Size(NamedTuple):
    queries: int
    keys: int
    left: int
    right: int
    sink_tokens: int
    chunk: int
    align: str = "bottom_right"
    batch: int = 2
    heads: int = 4

    @property
    def decoding(self):
        return self.keys > 100 * self.queries

    @property
    def name(self):
        return f"{'decode' if self.decoding else ''}{self.batch}x{self.queries}x{self.keys}"


ODD = (
    Size(129, 129, 64, 1, 3, 100),
    Size(127, 257, 127, 0, 64, 128, "top_left"),
    Size(257, 63, 1, 200, 1, 32),
    Size(3, 5, 0, 0, 2, 3),
    Size(193, 65, 30, 63, 70, 1000, "top_left"),
    Size(385, 641, 128, 65, 129, 384),
    Size(129, 257, 63, 64, 5, 192, batch=10, heads=20),  # more tiles than a GPU has multiprocessors
)
ALIGNED = (
    Size(128, 128, 64, 0, 4, 64),
    Size(256, 384, 128, 128, 128, 256, "top_left"),
    Size(320, 64, 63, 1, 1, 48),
    Size(384, 640, 200, 64, 65, 512),
    Size(144, 272, 127, 127, 16, 128, batch=10, heads=20),
)
# Rows so long that the Hopper kernels take their other shapes.
LONG_ODD = Size(577, 4099, 3000, 65, 129, 3500, heads=8)
LONG_ALIGNED = Size(576, 2048, 3000, 64, 128, 3584, heads=8)
DECODING_ODD = (Size(1, 777, 600, 0, 4, 700), Size(3, 1031, 555, 1, 70, 900))
DECODING_ALIGNED = (Size(1, 768, 600, 0, 4, 700), Size(3, 1040, 555, 1, 70, 900))


def sizes_of(variant):
    if variant.aligned:
        return (*ALIGNED, *DECODING_ALIGNED)
    return (*ODD, *(ALIGNED[:2] if variant.takes_any_length else ()), *DECODING_ODD)


def long_size_of(variant):
    return LONG_ALIGNED if variant.aligned else LONG_ODD


def build(variant, size, device):
    """Q, K, V and the options of a case. Everything outside the sequences is NaN."""
    drawn = FP32 if variant.dtype == FP8 else variant.dtype
    shape = {"kv_heads": size.heads // variant.group, "v_dim": variant.v_dim, "dtype": drawn, "device": device}

    def draw(batch, queries, keys):
        return random_qkv(batch, queries, keys, size.heads, variant.dim, **shape)

    q, k, v, sequences, count = LAYOUTS[variant.layout](variant, size, draw)
    options = {"sequences": sequences, "align": size.align, "deterministic": variant.has("deterministic")}
    if variant.dtype == FP8 or variant.fp8_cache:
        factors = 0.5 + torch.rand(3, count, shape["kv_heads"], device=device)
        q, k, v = q.to(variant.dtype), k.to(FP8), v.to(FP8)
        options["descale"] = (None if variant.fp8_cache else factors[0], factors[1], factors[2])
    keys = k.shape[-3] * (sequences.page_table.shape[1] if isinstance(sequences, foveal.Paged) else 1)
    grid = {"b": q.shape[0] if q.ndim == 4 else 1, "h": size.heads, "q": q.shape[-3], "k": keys}
    if variant.key_block:
        lists = (*q.shape[:-2], 1 if variant.shared_list else shape["kv_heads"], 2 + 75 // variant.key_block)
        indices = random_lists(lists, math.ceil(size.keys / variant.key_block), device)
        options |= {"key_indices": indices, "key_block": variant.key_block}
    return (
        q,
        k,
        k[..., : v.shape[-1]] if variant.latent else v,
        options | _feature_options(variant, size, grid, count, device),
    )


def _feature_options(variant, size, grid, count, device):
    def shape(axes):
        return [length if axis in axes else 1 for axis, length in grid.items()]

    half = BF16 if variant.dtype == FP8 else variant.dtype
    slopes = (count, size.heads) if variant.layout == "packed" else (size.heads,)
    makers = {
        "causal": lambda: {"causal": True},
        "window": lambda: {"window": (size.left, size.right)},
        "sink_tokens": lambda: {"sink_tokens": size.sink_tokens},
        "chunk": lambda: {"chunk": size.chunk},
        "mask": lambda: {"mask": patchy_mask(shape(variant.mask_axes), device)},
        "bias": lambda: {"bias": torch.randn(shape(variant.bias_axes), device=device).to(half)},
        "softcap": lambda: {"softcap": 2.5},
        "alibi": lambda: {"alibi_slopes": 0.1 * torch.rand(slopes, device=device)},
        "sink_logits": lambda: {"sink_logits": 2 * torch.randn(size.heads, device=device)},
        "dropout": lambda: {"dropout_p": 0.3},
        "deterministic": dict,
    }
    return {name: value for feature in variant.features.split() for name, value in makers[feature]().items()}


def random_lists(shape, count, device):
    """`key_indices` below `count`, with repeats, a few that are out of range, and any number of -1 at their ends."""
    indices = torch.randint(-1, count + 1, shape, dtype=torch.int32, device=device)
    used = torch.randint(2 * shape[-1] + 1, (*shape[:-1], 1), device=device)
    return indices.masked_fill_(torch.arange(shape[-1], device=device) >= used, -1)


def patchy_mask(shape, device):
    """Patches that are hidden, visible or mixed, as the tiles of a kernel are, and some rows that see nothing."""
    rows, columns = (torch.arange(length, device=device) // 128 for length in shape[2:])
    shares = torch.tensor([0.7, 1.0, 0.0], device=device)
    kinds = (rows[:, None] + 2 * columns + torch.arange(shape[0] * shape[1], device=device).view(*shape[:2], 1, 1)) % 3
    mask = torch.rand(shape, device=device) < shares[kinds]
    mask[:, :, 2:5] = False
    return mask


def _lengths(size):
    """Of each sequence's queries and keys: the first is whole, and the rest are cut anywhere."""
    cuts = [(1, 1), (0.5, 0.75), (0, 0.3), (0.4, 0), (0.999, 0.5), (0.25, 0.999), (0, 0)]
    pairs = [cuts[n % len(cuts)] for n in range(size.batch + 2 if size.heads > 2 else size.batch)]
    return [math.ceil(size.queries * q) for q, _ in pairs], [int(size.keys * k) for _, k in pairs]


def _poison_outside(tensor, starts, stops):
    for row, start, stop in zip(tensor, starts, stops, strict=True):
        row[:start], row[stop:] = math.nan, math.nan


def _integers(values, like, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=like.device)


def _dense(variant, size, draw):
    return *draw(size.batch, size.queries, size.keys), None, size.batch


def _padded(variant, size, draw):
    q_lengths, k_lengths = _lengths(size)
    k_start = [n % 2 * length // 3 for n, length in enumerate(k_lengths)]
    q, k, v = draw(len(q_lengths), size.queries, size.keys)
    _poison_outside(q, [0] * len(q), q_lengths)
    _poison_outside(k, k_start, k_lengths)
    _poison_outside(v, k_start, k_lengths)
    layout = foveal.Padded(
        q_lengths=_integers(q_lengths, q), k_lengths=_integers(k_lengths, q), k_start=_integers(k_start, q, torch.int64)
    )
    return q, k, v, layout, len(q)


def _total(lengths, variant):
    """A few tokens more than the sequences hold."""
    return sum(lengths) // 16 * 16 + (16 if variant.aligned else 17)


def _packed(variant, size, draw):
    """With a window, each sequence's slot also has two unused tokens."""
    lengths, spare = _lengths(size), 2 * variant.has("window")
    slots = [[length + spare for length in side] for side in lengths]
    q, k, v = (t[0] for t in draw(1, *(_total(side, variant) for side in slots)))
    for tensor, side in (q, 0), (k, 1), (v, 1):
        parts = tensor.split([*slots[side], len(tensor) - sum(slots[side])])
        _poison_outside(parts, [0] * len(parts), [*lengths[side], 0])
    used = {"used_q": _integers(lengths[0], q), "used_k": _integers(lengths[1], q)} if spare else {}
    hint = size.queries if size.queries < 200 else None
    layout = foveal.Packed(*(offsets_of(side, device=q.device) for side in slots), max_seqlen_q=hint, **used)
    return q, k, v, layout, len(slots[0])


def _paged(variant, size, draw):
    k_lengths = _lengths(size)[1]
    q, k, v = draw(len(k_lengths), size.queries, size.keys)
    k_lengths = _integers(k_lengths, q)
    k, v, table = paged_cache(k, v, variant.page_size, k_lengths=k_lengths)
    return q, k, v, foveal.Paged(table, k_lengths), len(q)


def _paged_packed(variant, size, draw):
    _, k, v, paged, count = _paged(variant, size, draw)
    q_lengths = _lengths(size)[0]
    q = draw(1, _total(q_lengths, variant), 0)[0][0]
    q[sum(q_lengths) :] = math.nan
    offsets = offsets_of(q_lengths, device=q.device)
    layout = foveal.Paged(paged.page_table, paged.k_lengths, cu_seqlens_q=offsets, max_seqlen_q=size.queries)
    return q, k, v, layout, count


LAYOUTS = {"dense": _dense, "padded": _padded, "packed": _packed, "paged": _paged, "paged_packed": _paged_packed}
