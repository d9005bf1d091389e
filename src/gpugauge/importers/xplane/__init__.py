"""The `.xplane.pb` files of JAX and TensorFlow, as `jax.profiler.trace` and `tf.profiler` write them."""

import re
from collections.abc import Iterator

from gpugauge.importers.protocol import TraceFile
from gpugauge.model.errors import InputError
from gpugauge.model.source import Source
from gpugauge.model.tables import Batch

# The first plane: its size, perhaps its id, and its name.
_PLANE = re.compile(
    rb"\n[\x80-\xff]{0,5}.(\x08[\x80-\xff]{0,9}.)?\x12.(/host:|/device:|Task Environment)", re.DOTALL
)
# The same events, cut down for a trace viewer.
_VIEWER_JSON = re.compile(rb'\{[^[]{0,200}\[(\{[^{}]*"process_name"[^{}]*\{"name": ?"/(device:|host:CPU))')


def recognises(head: bytes) -> bool:
    return bool(_PLANE.match(head) or _VIEWER_JSON.match(head))


def is_companion(file: TraceFile) -> bool:
    return not _PLANE.match(file.head)


def read(file: TraceFile, source: Source) -> Iterator[Batch]:
    if is_companion(file):
        raise InputError(
            f"{file.name} is what JAX or TensorFlow writes for a trace viewer, and it may lack events. "
            "Open the .xplane.pb file that was written beside it, or their folder."
        )
    from gpugauge.importers.xplane.space import read_space

    return read_space(file, source)
