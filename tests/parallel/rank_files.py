"""Small PyTorch traces, one for each rank of a made-up job."""

import gzip
import json

# An importer recognises it, so it is refused only once other files have been written.
FAILS_WHEN_READ = b"\x17\x08\x44tracing9\0"


def rank_trace(rank, kernels=3, ranks=None):
    """Each kernel lasts 10 µs and the rank's number of microseconds more."""
    events = [
        {
            "ph": "X",
            "cat": "kernel",
            "name": f"k{n % 7}",
            "pid": 0,
            "tid": 7,
            "ts": 2000 * n,
            "dur": 10 + rank,
        }
        | {"args": {"device": 0, "stream": 7, "correlation": n}}
        for n in range(kernels)
    ]
    about = {"rank": rank} | ({"world_size": ranks} if ranks else {})
    return json.dumps({"schemaVersion": 1, "distributedInfo": about, "traceEvents": events}).encode()


def write_ranks(folder, ranks, kernels=3):
    folder.mkdir(parents=True, exist_ok=True)
    for rank in range(ranks):
        (folder / f"rank-{rank}.json.gz").write_bytes(gzip.compress(rank_trace(rank, kernels, ranks)))
    return folder


def kernels_by_rank(capture):
    query = "select rank, count(*) from work join sources using (source) group by rank"
    return dict(zip(*capture.sql(query).to_pydict().values(), strict=True))
