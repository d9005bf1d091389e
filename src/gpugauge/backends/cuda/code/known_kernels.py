"""Keeps CUPTI's sampler able to tell which kernel a sample is of.

CUPTI lists the loaded kernels once, when the sampler is first enabled. It misses a kernel that is loaded
later while nothing of it is on, and one that its other profilers meet while the sampler is off. Their samples
are thrown away. The sampler cannot stay on, since no profiler can trace concurrent kernels while it is.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from ctypes import byref, c_void_p

from gpugauge.backends.cuda import driver
from gpugauge.backends.cuda.activity import listen
from gpugauge.backends.cuda.code.sampling import Sampler
from gpugauge.backends.cuda.context import own_streams
from gpugauge.backends.cuda.counters import session_cache
from gpugauge.backends.cuda.library import cupti
from gpugauge.model.errors import UnavailableError
from gpugauge.probe.channel import functions

_LONGEST_PERIOD_EXPONENT = 31
# Earlier releases are known to crash in cuptiFinalize beside graphs.
_SAFE_TO_RESTART = 24  # 12.6


def is_traced() -> bool:
    """Whether a recording or a measurement is under way. The sampler stays off then: it hangs a recording."""
    return bool(functions().gg_wanted())


@contextmanager
def introducing(context: c_void_p) -> Iterator[None]:
    """Show the sampler the kernels that are launched inside, before the counters meet them."""
    with ExitStack() as resources:
        with suppress(UnavailableError):
            resources.callback(Sampler(context, _LONGEST_PERIOD_EXPONENT).close)
            resources.enter_context(listen(serial=True, cubins=True))
        yield


def restart_cupti() -> bool:
    """Make CUPTI forget all and list the kernels anew, unless that could harm something that uses it."""
    library = cupti()
    if is_traced() or len(driver.devices_in_use()) > 1 or library.version < _SAFE_TO_RESTART:
        return False
    # It has room for one subscriber. The callback is never enabled, so any function will do.
    subscriber = c_void_p()
    if library.functions.cuptiSubscribe(byref(subscriber), library.functions.cuptiGetVersion, None):
        return False
    library.call("cuptiUnsubscribe", subscriber)
    session_cache.release()
    library.call("cuptiFinalize")
    own_streams.clear()  # CUPTI may give their numbers to other streams
    return True
