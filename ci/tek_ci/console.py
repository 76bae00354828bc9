"""Terminal output: results on stdout, and progress on stderr."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column

from tek_validation.reports.text import printable
from tek_validation.results import Status
from tek_validation.runner import Outcome

LOG_INTERVAL_SECONDS = 15.0
_LOG_WIDTH = 160


def show(renderable: RenderableType, *, stderr: bool = False) -> None:
    """Print with no padding at the ends of lines, and without failing where the locale is ASCII."""
    stream = sys.stderr if stderr else sys.stdout
    console = Console(file=stream, highlight=False, width=None if stream.isatty() else _LOG_WIDTH)
    with console.capture() as capture:
        console.print(renderable)
    text = "\n".join(line.rstrip() for line in capture.get().splitlines())
    if not console.encoding.startswith("utf"):
        text = text.replace("≥", ">=").replace("≤", "<=").encode("ascii", "backslashreplace").decode()
    print(text, file=stream, flush=True)


@contextlib.contextmanager
def progress(stage: str) -> Iterator[Callable[[Outcome], None]]:
    """Yield a function to call as a stage advances: it moves a bar on a terminal, and elsewhere logs now and then."""
    console = Console(stderr=True)
    if not console.is_interactive:
        yield _logger(stage)
        return
    columns = (
        SpinnerColumn("line"),
        TextColumn(stage, style="bold"),
        BarColumn(bar_width=24),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
    )
    with Progress(*columns, console=console, transient=True, expand=True, refresh_per_second=4) as bar:
        task = bar.add_task("starting", total=None)

        def watch(outcome: Outcome) -> None:
            total = len(outcome.collected)
            text = printable("  ".join([_count(outcome), *outcome.running[-1:]]))
            bar.update(task, total=total or None, completed=total - len(outcome.pending()), description=text)

        yield watch


def _logger(stage: str) -> Callable[[Outcome], None]:
    print(f"{stage}: starting", file=sys.stderr, flush=True)
    last = time.monotonic()

    def watch(outcome: Outcome) -> None:
        nonlocal last
        if outcome.finished or time.monotonic() - last >= LOG_INTERVAL_SECONDS:
            last = time.monotonic()
            print(f"{stage}: {_count(outcome)}", file=sys.stderr, flush=True)

    return watch


def _count(outcome: Outcome) -> str:
    total = len(outcome.collected)
    failed = sum(check.status == Status.FAILED for check in outcome.checks)
    return f"{total - len(outcome.pending())}/{total}" + (f", {failed} failed" if failed else "")
