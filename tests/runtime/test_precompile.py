"""After `foveal.precompile`, no mix of lengths needs a new kernel.

The mixes run on simulated GPUs, in a process of their own, where Triton's interpreter is off.
"""

import os
import random
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch

import foveal

pytest.importorskip("triton")

from foveal._runtime.compiler import compilations
from tests.compile.cards import CARDS
from tests.support.simulated_gpu import simulated

FULL = os.environ.get("FOVEAL_TEST_FULL") == "1"
LIMITS = {"max_tokens": 1500, "max_sequences": 48, "max_length": 40_000}
FP8 = torch.float8_e4m3fn


class Model(NamedTuple):
    """Its methods return a call: the function, its arguments and its keywords."""

    heads: int = 8
    kv_heads: int = 2
    dim: int = 64
    page_size: int = 16
    cache_dtype: torch.dtype = torch.bfloat16
    options: tuple = (("causal", True),)
    device: str = "cpu"

    def zeros(self, *shape, dtype=torch.bfloat16):
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def integers(self, *shape):
        return self.zeros(*shape, dtype=torch.int32)

    def caches(self, rows=4, slots=None):
        k, v = (
            self.zeros(rows, slots or self.page_size, self.kv_heads, self.dim, dtype=self.cache_dtype) for _ in "kv"
        )
        return (k, k[..., :512]) if self.dim == 576 else (k, v)

    def qkv(self, *tokens):
        """Views of one projection's output."""
        heads = self.heads, self.kv_heads, self.kv_heads
        q, k, v = torch.empty(*tokens, sum(heads), self.dim, dtype=torch.bfloat16, device=self.device).split(heads, -2)
        return q, k, None if self.dim == 576 else v

    def packed(self, sequences, tokens, pages, hint):
        table, lengths = self.integers(sequences, pages), self.integers(sequences)
        layout = foveal.Paged(table, lengths, cu_seqlens_q=self.integers(sequences + 1), max_seqlen_q=hint)
        return foveal.attention, (self.qkv(tokens)[0], *self.caches()), {"sequences": layout, **dict(self.options)}

    def dense(self, sequences, tokens, pages, hint):
        layout = foveal.Paged(self.integers(sequences, pages), self.integers(sequences))
        q = self.qkv(sequences, max(tokens // sequences, 1))[0]
        return foveal.attention, (q, *self.caches()), {"sequences": layout, **dict(self.options)}

    def write(self, sequences, tokens, pages, hint):
        slots = self.zeros(tokens, dtype=torch.int64)
        return foveal.write_cache, (*self.caches(), *self.qkv(tokens)[1:], slots), {}

    def append(self, sequences, tokens, pages, hint):
        q, k, v = self.qkv(tokens)
        keywords = {
            "page_table": self.integers(sequences, pages),
            "cu_seqlens_q": self.integers(sequences + 1),
            "max_seqlen_q": hint,
            "rotary": (self.zeros(64, 16),) * 2,
            "rotary_positions": self.integers(tokens),
            "alibi_slopes": self.zeros(sequences, self.heads, dtype=torch.float32),
            "out": q.new_empty(*q.shape[:2], min(self.dim, 512)),
        }
        arguments = q, *self.caches(), self.integers(sequences)
        return foveal.attention_with_cache, arguments, {"k": k, "v": v, **keywords, **dict(self.options)}

    def rows(self, sequences, tokens, pages, hint):
        q, k, v = self.qkv(sequences, max(tokens // sequences, 1))
        keywords = {"k": k, "v": v, "cache_rows": self.integers(sequences), **dict(self.options)}
        return foveal.attention_with_cache, (q, *self.caches(1, 3000), self.integers(sequences)), keywords


def random_mix(seed, model, max_tokens, max_sequences, max_length):
    """Each size is spread evenly over its logarithm, and is now and then at its limit."""
    rng = random.Random(seed)

    def size(most):
        return min(int((1.3 * most) ** rng.random()), most)

    sequences, pages = size(max_sequences), size(max_length // model.page_size)
    tokens = rng.choice([size(max_tokens), sequences * size(20)])
    return sequences, tokens, pages, rng.choice([None, size(tokens), size(max_tokens)])


def precompile(call, limits=LIMITS):
    function, args, kwargs = call(3, 7, 5, None)
    return foveal.precompile(function, *args, **kwargs, **limits)


def check_mixes(model, calls, mixes, limits=LIMITS):
    calls = [getattr(model, name) for name in calls]
    kernels = [precompile(call, limits) for call in calls]
    compiled = compilations()
    for call in calls:
        for mix in (random_mix(seed, model, **limits) for seed in range(mixes)):
            function, args, kwargs = call(*mix)
            function(*args, **kwargs)
            assert compilations() == compiled, f"{call} compiled a kernel for {mix}"
    return kernels


def check_on_simulated_gpu(card, model, *calls):
    with simulated(card) as launches:
        precompile(model.write)
        assert launches == []
        kernels = check_mixes(model, calls, 3000 if FULL else 200)
        used = {(name, signature, str(options)) for name, (signature, options), _ in launches}
        print(f"{card.name}, {model}, {calls}: {kernels} kernels, of which the mixes used {len(used)}")
        assert sum(kernels) >= len(used) > 1


def test_no_mix_compiles_after_precompile():
    command, env = [sys.executable, "-m", __name__], {**os.environ, "TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, cwd=__file__.rsplit("tests", 1)[0])
    assert done.returncode == 0, done.stdout + done.stderr[-5000:]


@pytest.mark.gpu
def test_no_mix_compiles_on_this_gpu():
    limits = LIMITS if FULL else {**LIMITS, "max_length": 256}  # Longer caches are split, which takes more kernels.
    assert min(check_mixes(Model(device="cuda"), ("packed", "write"), 200, limits)) > 0
    torch.cuda.synchronize()


@pytest.mark.parametrize("call", ["write", "rows"])
def test_nothing_is_written(call):
    model = Model(device="cuda" if torch.cuda.is_available() and call == "write" else "cpu")
    function, args, kwargs = getattr(model, call)(2, 6, 1, None)
    caches, new = (args[:2], args[2:4]) if call == "write" else (args[1:3], (kwargs["k"], kwargs["v"]))
    for tensor in new:
        tensor.fill_(1)
    foveal.precompile(function, *args, **kwargs, **LIMITS)
    assert not any(cache.any() for cache in caches)
    function(*args, **kwargs)
    assert all(cache.any() for cache in caches)


def test_bad_examples_raise():
    function, (q, k, v), kwargs = Model().packed(2, 6, 1, None)
    with pytest.raises(TypeError, match="function must be"):
        foveal.precompile(foveal.merge, [q], [q])
    with pytest.raises(ValueError, match="Paged"):
        foveal.precompile(function, q, k, v)
    with pytest.raises(ValueError, match="max_tokens"):
        foveal.precompile(function, q, k, v, **kwargs, max_tokens=0)
    with pytest.raises(ValueError, match="cannot take a mask"):
        foveal.precompile(function, q, k, v, **kwargs, mask=torch.ones(6, 6, dtype=torch.bool))
    with pytest.raises(TypeError, match="casual"):
        foveal.precompile(function, q, k, v, **kwargs, casual=True)
    with pytest.raises(ValueError, match="heads"):
        foveal.precompile(function, q[:, :3], k, v, **kwargs)
    with pytest.raises(TypeError, match="tensor"):
        foveal.precompile(function, None, k, v, **kwargs)


if __name__ == "__main__":
    for card in (CARDS[90], CARDS[80]):
        check_on_simulated_gpu(card, Model(), "packed", "dense", "write")
        if FULL:
            for model in (
                Model(9, 3, 64, 1),
                Model(32, 32, 128, 256),
                Model(7, 1, 72, 48),
                Model(3, 1, 36, 16),
                Model(32, 8, 128, 64, FP8),
                Model(16, 1, 576, 64),
                Model(options=(("window", (700, 0)), ("sink_tokens", 4))),
                Model(options=(("causal", True), ("batch_invariant", True))),
            ):
                check_on_simulated_gpu(card, model, "packed", "dense", "write", "append", "rows")
    check_on_simulated_gpu(CARDS[90], Model(7, 1, 72, 128), "append", "rows")
