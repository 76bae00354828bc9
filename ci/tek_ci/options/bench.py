import argparse
from pathlib import Path

SUMMARY = "time tek beside other libraries, or time your own training job"

#: The options that only one of the two forms takes, with where each is stored.
SUITE_OPTIONS = {"-k": "keyword"} | {f"--{name}": name for name in ("against", "suite", "rounds", "warm")}
JOB_OPTIONS = {"--engine-option": "engine_options"} | {
    f"--{name}": name for name in ("pattern", "nvtx", "loss", "unit", "warmup", "timeout", "image")
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--runs N] [--out DIR] [--json] [OPTIONS] [-- COMMAND ...]"
    parser.add_argument("--runs", type=int, metavar="N", help="run N processes, and save a file of each for `tek gate`")
    parser.add_argument("--out", type=Path, metavar="DIR", help="the files' folder (default: a new one in tek-bench)")

    add = parser.add_argument_group("tek's benchmarks").add_argument
    add("--against", default="", metavar="PEERS", help="any of te, torchao, torch and fla, with commas")
    add("-k", dest="keyword", default="", metavar="EXPR", help="run only the cases that match, as in pytest")
    add("--suite", choices=("quick", "full"), help="how much to run (default: full)")
    add("--rounds", type=int, metavar="N", help="how often each side is timed (default: 8 to 25, by case)")
    add("--warm", action="store_true", help="time nothing: compile the cases, on several cores")

    group = parser.add_argument_group("your own job")
    add, one_of = group.add_argument, group.add_mutually_exclusive_group().add_argument
    add("job", nargs="*", metavar="COMMAND", help="what to run, after --")
    one_of(
        "--pattern",
        default="",
        metavar="REGEX",
        help="a step's line, whose group is its time; or megatron, maxtext, nemo or tqdm (default: the usual forms)",
    )
    one_of("--nvtx", default="", metavar="RANGE", help="time this NVTX range instead, under Nsight Systems")
    add("--loss", default="", metavar="REGEX", help="whose group is the loss (default: the number after `loss`)")
    add("--unit", choices=("ns", "us", "ms", "s", "min"), help="of the logged times (default: as the line says)")
    add("--warmup", type=int, metavar="N", help="how many steps to drop (default: a fifth, and at least 2)")
    add("--timeout", type=float, metavar="SECONDS", help="stop a run that takes longer (default: 3600)")
    add("--image", default="", help="run it in this image, with the current folder mounted")
    add(
        "--engine-option",
        dest="engine_options",
        action="append",
        default=[],
        metavar="OPTION",
        help="for docker or podman run, as in --engine-option=--volume=/data:/data",
    )
