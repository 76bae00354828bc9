"""`tek bench --runs`: one file for each process run, which is the sample that `tek gate` judges."""

import argparse
import json
import os
import re
import statistics
import sys
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tek_ci.command import CommandError, Exit, print_json
from tek_ci.console import show
from tek_perf.summary import FORMAT_VERSION
from tek_validation import storage
from tek_validation.reports.terminal import literal

Document = dict[str, Any]
#: Given a path to which it may add a suffix for each file that it keeps, such as a log.
OneRun = Callable[[Path], tuple[Document, Exit]]

_RUN = re.compile(r"run-(\d{1,9})\.")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def repeat(arguments: argparse.Namespace, one_run: OneRun) -> Exit:
    """Each run is saved as it ends. A failed case does not stop the series, but anything else that goes wrong does."""
    folder = arguments.out or Path("tek-bench", f"{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}")
    first, count = _prepare(folder), arguments.runs or 1
    saved: dict[Path, Document] = {}
    statuses, problem = [], ""
    for number in range(first, first + count):
        print(f"run {number - first + 1} of {count}", file=sys.stderr, flush=True)
        try:
            document, status = one_run(folder / "logs" / f"run-{number:03}")
            statuses.append(status)
            if status == Exit.INCONCLUSIVE or document["interrupted"]:  # a part of a run is no sample
                problem = "interrupted" if document["interrupted"] else "no case ran"
            else:
                saved[_save(folder / f"run-{number:03}.json", document)] = document
        except CommandError as error:
            problem = str(error)
            statuses.append(error.status)
        except KeyboardInterrupt:
            problem = "interrupted"
            statuses.append(Exit.INCONCLUSIVE)
        if problem:
            problem = f"run {number - first + 1} of {count}: {problem}"
            break
    status = Exit.FAILED if Exit.FAILED in statuses else max(statuses)
    _conclude(folder, saved, problem, status, arguments.json)
    return status


def _prepare(folder: Path) -> int:
    """The number of the next run. A folder is added to, so that two sides can take turns."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with storage.replacing(probe := folder / f".tek-{os.getpid()}") as draft:
            draft.touch()
        probe.unlink()
        names = [path.name for path in (*folder.glob("run-*.json"), *folder.glob("logs/run-*"))]
    except OSError as error:
        raise CommandError(f"cannot write to {folder}: {error.strerror or error}. Choose another --out") from None
    if any(name.endswith(".json") for name in names):
        print(f"tek: adding to the runs in {folder}, which a gate will take for the same code", file=sys.stderr)
    return 1 + max((int(found[1]) for name in names if (found := _RUN.match(name))), default=0)


def _save(path: Path, document: Document) -> Path:
    try:
        storage.write_atomically(path, json.dumps(document, indent=1, allow_nan=False) + "\n")
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror or error}", Exit.INCONCLUSIVE) from None
    return path


def _conclude(folder: Path, saved: dict[Path, Document], problem: str, status: Exit, as_json: bool) -> None:
    documents = list(saved.values())
    if as_json:
        head = {"format_version": FORMAT_VERSION, "out": str(folder), "files": list(map(str, saved))}
        trouble = {"error": problem, "exit_status": status} if problem else {}
        kernels = documents[-1]["kernels"] if documents else []
        print_json(head | trouble | {"cases": _across(documents), "kernels": kernels, "runs": documents})
    elif saved:
        show(literal(f"\n{len(saved)} {'run was' if len(saved) == 1 else 'runs were'} added to {folder}", "bold"))
        for case in _across(documents) if len(saved) > 1 else ():
            spread = (max(case["runs"]) - min(case["runs"])) / case["seconds"]
            show(literal(f"  {case['id']}: {1e3 * case['seconds']:.4g} ms, spread {spread:.1%} between runs"))
    if problem:
        print(f"tek: {problem}", file=sys.stderr)


def _across(documents: Sequence[Document]) -> list[dict[str, Any]]:
    """Each case's time in every run, and their median."""
    times: dict[str, list[float]] = {}
    for document in documents:
        for case in document["cases"]:
            if "seconds" in case:
                times.setdefault(case["id"], []).append(case["seconds"])
    return [{"id": name, "seconds": statistics.median(runs), "runs": runs} for name, runs in times.items()]
