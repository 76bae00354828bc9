"""The command line. A command's module is imported only when it runs, so that `tek --help` starts at once."""

import argparse
import importlib
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import tek
from tek_ci.command import CommandError, Exit, print_json

EPILOG = "Exit status: 0 holds, 1 a check failed, 2 bad input or usage, 3 nothing could be concluded."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CommandError(f"{message}. See `{self.prog} --help`.")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tek", description="Prove that tek is right and fast on this machine.", epilog=EPILOG)
    parser.add_argument("--version", action="version", version=f"tek {tek.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        """Register `tek_ci.<name>.run(arguments) -> Exit`."""
        command = commands.add_parser(name, help=summary, description=summary, epilog=EPILOG, allow_abbrev=False)
        command.add_argument("--json", action="store_true", help="print one JSON document, and nothing else, to stdout")
        return command

    validate = add_command("validate", "check the environment, parity and speed, and write a report")
    validate.add_argument(
        "--suite", choices=("quick", "full"), default="quick", help="how much to run (default: quick)"
    )
    validate.add_argument(
        "--require",
        action="append",
        default=[],
        metavar="CHECK",
        help="fail unless this ran and passed: `gpu`, a stage, or a check's id or the start of one; may be repeated",
    )
    validate.add_argument(
        "--out", type=Path, default=Path("tek-report"), metavar="DIR", help="the report's folder (default: tek-report)"
    )
    validate.add_argument(
        "-k", dest="keyword", default="", metavar="EXPR", help="run only the checks that match, as in pytest"
    )
    _add_bench_options(add_command("bench", "time tek beside other libraries, with kernel times, launches and memory"))
    add_command("doctor", "show the GPU, the libraries loaded, which recipes are native, and what to fix")
    return parser


def _add_bench_options(bench: argparse.ArgumentParser) -> None:
    bench.add_argument("--against", default="", metavar="PEERS", help="any of te, torchao and torch, with commas")
    bench.add_argument(
        "-k", dest="keyword", default="", metavar="EXPR", help="run only the cases that match, as in pytest"
    )
    bench.add_argument("--suite", choices=("quick", "full"), default="full", help="how much to run (default: full)")
    bench.add_argument("--rounds", type=int, default=8, metavar="N", help="how often each side is timed (default: 8)")
    bench.add_argument("--warm", action="store_true", help="time nothing: compile the cases, on several cores")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # A scheduler's SIGTERM must unwind as Ctrl-C does, or the children would keep the GPU.
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    for number, handler in handlers.items():
        if handler != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    try:
        arguments = build_parser().parse_args(words)
        return importlib.import_module(f"tek_ci.{arguments.command}").run(arguments)
    except CommandError as error:
        return _give_up(str(error), error.status, words)
    except KeyboardInterrupt:
        return _give_up("interrupted", Exit.INCONCLUSIVE, words)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
        return Exit.INCONCLUSIVE
    except Exception as error:  # Python's own status for this, 1, would read as a failed check
        traceback.print_exc()
        return _give_up(f"unexpected {type(error).__name__}: {error}", Exit.INCONCLUSIVE, words)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _give_up(message: str, status: Exit, words: Sequence[str]) -> Exit:
    print(f"tek: {message}", file=sys.stderr)
    if "--json" in words:
        print_json({"error": message, "exit_status": status})
    return status
