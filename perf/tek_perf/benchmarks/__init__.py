"""What `tek validate` and `tek bench` time. Each case runs in turns with its ceiling or peers, and reports ratios."""

import pytest

from tek_perf.timing import STOPWATCH
from tek_validation.parity.catalogue import NO_SLOW_FALLBACK

#: The marks of a file whose cases take the `contest` fixture.
CONTEST = [pytest.mark.gpu, pytest.mark.benchmark(timer=STOPWATCH), NO_SLOW_FALLBACK]
