"""Run a program with foveal standing in for xFormers and FlashAttention, and optionally for PyTorch's attention."""

import argparse
import atexit
import importlib.util
import os
import runpy
import sys
from pathlib import Path

from .. import compat
from ..compat._registry import LIBRARIES
from ..integrations import _report
from ..integrations.pytorch import override_sdpa
from .report import print_report
from .terminal import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "foveal run [options] script.py [args ...]\n       foveal run [options] -m module [args ...]"
    parser.add_argument("--sdpa", action="store_true", help="also run PyTorch's scaled_dot_product_attention on foveal")
    parser.add_argument(
        "--libraries",
        type=lambda names: [] if names == "none" else names.split(","),
        metavar="A,B",
        help=f"stand in for only these of {', '.join(LIBRARIES)}, or for none",
    )
    parser.add_argument("--report", action="store_true", help="at exit, list the calls that were and were not served")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, and its own arguments")


def main(args: argparse.Namespace) -> int:
    if not args.program:
        raise UsageError("name a script, or a module after -m")
    target = args.program[0]
    if not args.is_module and not Path(target).exists():
        raise UsageError(f"there is no file {target}")

    # The path is set first, so that `install` sees which names the program's own modules take.
    home = os.getcwd() if args.is_module else str(Path(target).resolve().parent)
    if getattr(sys.flags, "safe_path", False) or sys.flags.isolated:
        home = sys.path[0]
    sys.path[0], sys.argv = home, list(args.program)
    try:
        compat.install(args.libraries)
    except ValueError as error:
        raise UsageError(f"--{error}") from None
    if args.sdpa:
        override_sdpa()
    if args.report:  # Unlike a `finally` clause, this waits for the program's threads.
        atexit.register(print_report, _report.start())
    if args.is_module:
        if not (package := target.partition(".")[0]) or importlib.util.find_spec(package) is None:
            raise UsageError(f"there is no module {target!r}")
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(target, run_name="__main__")
    return 0
