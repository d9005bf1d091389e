"""Samples of the host's stacks as stretches of time, and the stacks of autograd's threads."""

import numpy as np
import pyarrow as pa

from gpugauge.backends.cuda.records import RecordArray
from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import column, labels
from gpugauge.model.stacks import Frame, stack_column
from gpugauge.model.trees import ROOT
from gpugauge.probe.protocol import HELPER, Collection
from gpugauge.recording.stacks import Stacks

# A longer stretch is cut, so that it is stored while the thread is still in it.
_LONGEST_NS = 1_000_000_000
_BACKWARDS_KEPT = 8192
_THREAD, _TIME, _NODE, _STATE = range(4)


class Samples:
    def __init__(self, stacks: Stacks) -> None:
        self._stacks = stacks
        self._held = np.empty((0, 4), np.int64)  # each thread's last sample, whose end is not known yet
        # When a thread was seen to wait in `backward`, and its stack.
        self._backward_ns, self._backward_nodes = np.zeros(1, np.int64), np.full(1, ROOT)

    def add(self, samples: RecordArray, until_ns: int | None = None) -> pa.Table:
        """Rows of `stack_samples` for the stretches that these SAMPLE rows end. `until_ns` ends the rest."""
        new = np.column_stack(
            [
                samples["thread"],
                samples["start_ns"],
                self._stacks.nodes(samples["stack"]),
                samples["first"].astype(np.int64),
            ]
        )
        self._note_backward(new[np.argsort(new[:, _TIME], kind="stable")])
        rows = np.concatenate([self._held, new])
        rows = rows[np.lexsort((rows[:, _TIME], rows[:, _THREAD]))]
        # A sample has the state of its thread's last one that tells any.
        tells = (rows[:, _STATE] != Collection.AS_BEFORE) | (np.diff(rows[:, _THREAD], prepend=-1) != 0)
        rows[:, _STATE] = rows[np.flatnonzero(tells)[tells.cumsum() - 1], _STATE].clip(Collection.STOPS)
        alike = np.column_stack([rows[:, [_THREAD, _NODE, _STATE]], rows[:, _TIME] // _LONGEST_NS])
        rows = rows[np.diff(alike, axis=0, prepend=-1).any(axis=1)]
        last = np.diff(rows[:, _THREAD], append=-1) != 0
        end_ns = np.where(last, until_ns or 0, np.roll(rows[:, _TIME], -1))
        self._held = rows[last]
        stored = (end_ns > rows[:, _TIME]) & (rows[:, _NODE] != ROOT)
        thread, start_ns, node, state = rows[stored].T
        return pa.table(
            {
                "thread": column(thread),
                "start_ns": column(start_ns),
                "end_ns": column(end_ns[stored]),
                "stack": stack_column(node),
                "state": labels(state - Collection.STARTS, ["garbage collection"]),
            }
        )

    def nodes(self, rows: RecordArray) -> Ints:
        """The stack of each row. That of autograd's threads lies beneath the `backward` that they serve."""
        helps = rows["stack"] & np.uint64(HELPER) > 0
        if not helps.any():
            return self._stacks.nodes(rows["stack"])
        latest = np.searchsorted(self._backward_ns, rows["start_ns"], side="right") - 1
        return self._stacks.nodes(rows["stack"], np.where(helps, self._backward_nodes[latest.clip(0)], ROOT))

    def _note_backward(self, samples: Ints) -> None:
        waiting = [
            node for node in set(samples[:, _NODE].tolist()) if _runs_backward(self._stacks.tree.names[node])
        ]
        found = samples[np.isin(samples[:, _NODE], waiting)]
        self._backward_ns = np.append(self._backward_ns[-_BACKWARDS_KEPT:], found[:, _TIME])
        self._backward_nodes = np.append(self._backward_nodes[-_BACKWARDS_KEPT:], found[:, _NODE])


def _runs_backward(frame: Frame) -> bool:
    in_autograd = (frame.file or "").endswith(("torch/autograd/graph.py", "torch/autograd/__init__.py"))
    return in_autograd and frame.function in ("_engine_run_backward", "backward", "grad")
