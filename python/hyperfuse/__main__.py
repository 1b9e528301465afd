"""`python -m hyperfuse info | check | demo | bench`"""

import argparse
import sys
from pathlib import Path

from hyperfuse._cli.bench.run import PEERS, run_bench, show_saved
from hyperfuse._cli.check.run import run_check
from hyperfuse._cli.demo import run_demo
from hyperfuse._cli.info import print_info


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m hyperfuse")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the back ends that were built and are in use")
    check = commands.add_parser("check", help="compare every operator with its formula")
    check.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU if there is one")
    commands.add_parser("demo", help="run the main operators and a model beside plain PyTorch")
    bench = commands.add_parser("bench", help="time the operators beside their peers")
    bench.add_argument(
        "--cases",
        nargs="+",
        default=["*"],
        metavar="PATTERN",
        help="shell-style patterns of the cases' names, such as 'mhc.pre/*' (default: all)",
    )
    bench.add_argument(
        "--peers", nargs="*", choices=PEERS, default=PEERS, help="the peers to time (default: all)"
    )
    bench.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU if there is one")
    bench.add_argument(
        "--json", type=Path, metavar="FILE", help="a new file (default: bench-<time>.json)"
    )
    bench.add_argument(
        "--figure",
        type=Path,
        metavar="FILE",
        help="a new SVG, PNG or PDF chart of the speed-ups",
    )
    bench.add_argument(
        "--from", dest="saved", type=Path, metavar="FILE", help="show an earlier run; time nothing"
    )
    return parser


def _main() -> int:
    parser = _parser()
    args = parser.parse_args()
    try:
        if args.command == "info":
            print_info()
            return 0
        if args.command == "check":
            return 0 if run_check(args.device) else 1
        if args.command == "demo":
            return 0 if run_demo() else 1
        if not args.saved:
            return (
                0 if run_bench(args.cases, args.peers, args.device, args.json, args.figure) else 1
            )
        if args.device or args.json:
            raise ValueError("--from: expected no --device or --json, since nothing runs, got one")
        return 0 if show_saved(args.cases, args.peers, args.saved, args.figure) else 1
    except ValueError as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")


if __name__ == "__main__":
    sys.exit(_main())
