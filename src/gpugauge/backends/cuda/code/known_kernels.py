"""Keeps CUPTI's sampler able to tell which kernel a sample is of.

CUPTI lists the loaded kernels once, when the sampler is first enabled. It misses a kernel that is loaded
later while nothing of it is on, and one that its other profilers meet while the sampler is off. Their samples
are thrown away. The sampler cannot stay on, since no profiler can trace concurrent kernels while it is.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from ctypes import c_void_p

from gpugauge.backends.cuda.activity import listen
from gpugauge.backends.cuda.code.sampling import Sampler
from gpugauge.backends.cuda.control import traced
from gpugauge.model.errors import UnavailableError

_LONGEST_PERIOD_EXPONENT = 31


def is_traced() -> bool:
    """Whether a recording or a measurement is under way. The sampler stays off then: it hangs a recording."""
    return bool(traced())


@contextmanager
def introducing(context: c_void_p) -> Iterator[None]:
    """Show the sampler the kernels that are launched inside, before the counters meet them."""
    with ExitStack() as resources:
        with suppress(UnavailableError):
            resources.callback(Sampler(context, _LONGEST_PERIOD_EXPONENT).close)
            resources.enter_context(listen(serial=True, cubins=True))
        yield
