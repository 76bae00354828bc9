"""What a test tells the report, beyond passing or failing."""

from typing import Any, NoReturn

import pytest

from tek_validation.results import Measurement, Status


class Evidence:
    """The value of the `evidence` fixture."""

    def __init__(self) -> None:
        self.errors: list[Measurement] = []
        self.facts: dict[str, Any] = {}
        self.on_pass = Status.PASSED
        self.on_skip = Status.NOT_RUN
        #: Whether other processes held a GPU for this check.
        self.used_gpu = False

    def error(self, name: str, error: float, budget: float) -> None:
        """Record an error, and raise AssertionError unless it is within the budget. NaN is within none.

        A budget of 0 means bit for bit; the error is then the number of elements that differ.
        """
        __tracebackhide__ = True
        measurement = Measurement(name, float(error), float(budget))
        self.errors.append(measurement)
        if not measurement.holds:
            raise AssertionError(str(measurement))

    def note(self, **facts: Any) -> None:
        """Attach facts to the check, such as the device or the backend that ran."""
        self.facts.update(facts)

    def compiled_only(self, **facts: Any) -> None:
        """Say that the code was built and not executed, so that a pass is reported as "compiled only"."""
        self.on_pass = Status.COMPILED_ONLY
        self.note(**facts)

    def not_applicable(self, reason: str) -> NoReturn:
        """End the test: what it checks has no meaning here."""
        __tracebackhide__ = True
        self.on_skip = Status.NOT_APPLICABLE
        pytest.skip(reason)
