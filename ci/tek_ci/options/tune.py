import argparse
from pathlib import Path

SUMMARY = "time the kernels' candidate tiles on this GPU, and write a table of the fastest"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("kinds", nargs="*", metavar="KIND", help="which tiles, such as mx or 'gated amax' (default: all)")
    add("--out", type=Path, metavar="PATH", help="a folder or a .json file (default: TEK_TILES, or the kernel cache)")
    add("--workers", type=int, metavar="N", help="how many kernels to compile at once (default: one for each core)")
    add("--check", type=Path, metavar="FILE", help="time nothing: say whether this table would be used here")
