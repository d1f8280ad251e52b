"""The user's own attention shapes, as a suite."""

import argparse
from collections.abc import Iterator

import torch

from .._bench.attention import DTYPES, Shape, both_cases, usual_implementations
from .._bench.case import Case
from .._bench.suites import Suite
from .terminal import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("your own shapes", "Each is timed forward and backward.").add_argument
    add("--shape", type=_sizes, action="append", default=[], metavar="B,L,H,D", help="batch, length, heads and dim")
    add("--kv-length", type=positive, metavar="N", help="by default, that of the queries")
    add("--kv-heads", type=positive, metavar="N", help="by default, those of the queries")
    add("--causal", action="store_true", help="the last query sits on the last key")
    add("--dtype", choices=DTYPES, help="by default bf16, or fp32 on a CPU")


def suites_of(args: argparse.Namespace) -> list[Suite]:
    if not args.shape:
        if args.kv_length or args.kv_heads or args.causal or args.dtype:
            raise UsageError("--kv-length, --kv-heads, --causal and --dtype apply to --shape; filter a suite with -k")
        return []
    for _, _, heads, _ in args.shape:
        if heads % (args.kv_heads or heads):
            raise UsageError(f"--kv-heads must divide the number of heads, got {args.kv_heads} and {heads}")

    def cases(device: torch.device) -> Iterator[Case]:
        dtype = DTYPES[args.dtype or ("bf16" if device.type == "cuda" else "fp32")]
        for batch, length, heads, dim in args.shape:
            shape = Shape(batch, length, heads, dim, args.causal, args.kv_heads, args.kv_length, dtype=dtype)
            yield from both_cases(shape, usual_implementations(device), device)

    return [Suite("shapes", "Your own shapes.", cases, ("cuda", "cpu"))]


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"needs a positive whole number, got {text!r}")
    return int(text)


def _sizes(text: str) -> tuple[int, ...]:
    if text.count(",") != 3:
        raise argparse.ArgumentTypeError(f"needs batch,length,heads,dim, such as 4,4096,16,128, got {text!r}")
    return tuple(map(positive, text.split(",")))
