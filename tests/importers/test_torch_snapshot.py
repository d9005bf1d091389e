import gzip
import pickle
from pathlib import Path

import pytest

import gpugauge as gg
from gpugauge.model.errors import InputError

MIB, BASE = 1 << 20, 1 << 40


def frames(line):
    return [
        {"filename": "CUDACachingAllocator.cpp", "line": 0, "name": "malloc"},
        {"filename": "/home/kim/env/lib/python3.12/site-packages/torch/nn/linear.py", "line": 9, "name": "f"},
        {"filename": "/home/kim/project/models/net.py", "line": line, "name": "forward"},
        {"filename": "/home/kim/project/train.py", "line": 1, "name": "<module>"},
    ]


def snapshot(events, blocks, **more):
    """Events are action, offset, size and line. Blocks are size and line, or None if they are free."""
    listed = [
        {"size": size, "state": "active_allocated" if line else "inactive", "frames": frames(line or 0)}
        for size, line in blocks
    ]
    segment = {"device": 0, "address": BASE, "total_size": sum(size for size, _ in blocks), "blocks": listed}
    trace = [
        {"action": action, "addr": BASE + offset, "size": size, "frames": frames(line), "time_us": 10**15}
        for action, offset, size, line in events
    ]
    return {"segments": [segment], "device_traces": [trace], **more}


def freed(offset, size):
    return [("free_requested", offset, size, 99), ("free_completed", offset, size, 99)]


# The second block leaves half a megabyte of its segment, which is too little to split off.
EVENTS = [
    ("segment_alloc", 0, 20 * MIB, 2),
    ("alloc", 0, 4 * MIB - 100, 2),
    ("alloc", 4 * MIB, 15 * MIB + MIB // 2, 3),
    *freed(4 * MIB, 15 * MIB + MIB // 2),
]
BLOCKS = [(4 * MIB, 2), (16 * MIB, None)]
CLEAN = pickle.dumps(snapshot(EVENTS, BLOCKS))


def summary(tmp_path, content):
    (tmp_path / "snapshot").write_bytes(content if isinstance(content, bytes) else pickle.dumps(content))
    return gg.open(tmp_path / "snapshot").summary()


def by_line(found):
    return [(line.file, line.line, line.bytes / MIB) for line in found.memory.lines]


@pytest.mark.parametrize("content", [CLEAN, gzip.compress(CLEAN), pickle.dumps(snapshot(EVENTS, BLOCKS), 2)])
def test_the_peak_counts_blocks_as_pytorch_does(tmp_path, content):
    assert by_line(summary(tmp_path, content)) == [("models/net.py", 3, 16), ("models/net.py", 2, 4)]


def test_a_real_snapshot_has_the_peak_that_pytorch_counted():
    """One training step of a transformer on an H100, under PyTorch 2.11, with shortened paths."""
    memory = gg.open(Path(__file__).with_name("torch_snapshot.pickle.gz")).summary().memory
    assert (memory.peak_bytes, memory.peak_reserved_bytes) == (737_386_496, 794_820_608)
    assert (str(memory.lines[0].location), memory.lines[0].bytes) == ("train.py:7", 462_579_712)


def test_the_allocators_settings_change_its_blocks(tmp_path):
    expandable = snapshot([("segment_map", *EVENTS[0][1:]), *EVENTS[1:]], BLOCKS)
    assert summary(tmp_path, expandable).memory.peak_bytes == 19.5 * MIB
    events = [("alloc", 0, 4 * MIB + 1, 2), *freed(0, 4 * MIB + 1)]
    rounding = {"roundup_power2_divisions": {str(1 << power): 4 for power in range(16)}}
    for settings, mib in ((rounding, 5), ({"max_split_size": 4 * MIB}, 20)):
        content = snapshot(events, [(20 * MIB, None)], allocator_settings=settings)
        assert summary(tmp_path, content).memory.peak_bytes == mib * MIB


def test_a_history_that_lacks_its_start_or_is_absent_still_adds_up(tmp_path):
    cut = summary(tmp_path, snapshot(EVENTS[3:], BLOCKS))
    assert by_line(cut) == [(None, None, 16), ("models/net.py", 2, 4)]
    none = summary(tmp_path, snapshot([], BLOCKS))
    assert (by_line(none), none.memory.reserved_bytes) == ([("models/net.py", 2, 4)], 20 * MIB)
    assert "no history" in none.warnings[0]


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("protocol", range(2, 6))
def test_nothing_in_a_pickle_runs(tmp_path, protocol):
    content = pickle.dumps({"segments": [Touch(tmp_path / "ran")]}, protocol)
    with pytest.raises(InputError, match="Nothing in this file was run"):
        summary(tmp_path, content)
    assert not (tmp_path / "ran").exists()
    pickle.loads(content)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN[:-40], "cut short"),
        ({"segments": 3}, "not as torch"),
        (["segments"], "not as torch"),
        (snapshot([("alloc", 0, 1 << 70, 1)], BLOCKS), "not as torch"),
    ],
    ids=["cut", "no list", "no dict", "huge"],
)
def test_other_pickles_get_a_clear_error(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        summary(tmp_path, content)
