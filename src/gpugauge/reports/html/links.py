"""A place in the page as the address that assets/common/address.js reads."""

import hashlib
from urllib.parse import urlencode

from gpugauge.reports.document import Place
from gpugauge.reports.text import printable


def name_key(full_name: str) -> str:
    """Stands for a kernel's name in an address, since C++ names run to kilobytes."""
    return hashlib.blake2b(full_name.encode(errors="replace"), digest_size=6).hexdigest()


def address(place: Place | None, measurement: int | None = None) -> str | None:
    """None for a place that says nothing. `measurement` is the one that the link stands in."""
    if place is None or place == Place():
        return None
    if place.measurement is not None:
        return f"#show=measurement-{place.measurement}"
    if place.dispatch is not None:
        return (
            None
            if measurement is None
            else f"#show=kernels-{measurement}&kernels-{measurement}={place.dispatch}"
        )
    has_times = place.start_ns is not None and place.end_ns is not None
    fields = {
        "show": "timeline",
        "work": None if place.work is None else name_key(place.work),
        "kind": place.kind,
        "scope": place.scope,
        "line": place.location,
        "function": place.location.function if place.location and place.location.line is None else None,
        "module": place.module,
        "queue": place.queue,
        "pid": place.pid,
        "rank": place.rank,
        "collective": place.collective,
        "range": f"{place.start_ns},{place.end_ns}" if has_times else None,
    }
    known = {name: printable(str(value)) for name, value in fields.items() if value is not None}
    return f"#{urlencode(known)}"
