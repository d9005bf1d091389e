import numpy as np

from gpugauge.timeline.blocks import Blocks, Pile, merge_short


def slices(lane, start, length):
    lane, start, length = map(np.array, (lane, start, length))
    return Blocks(lane, start, start + length, np.ones_like(start), length, length)


def test_short_neighbours_join_and_long_slices_and_other_lanes_stay():
    merged, longest = merge_short(slices([0, 0, 0, 0, 1], [0, 10, 40, 250, 250], [5, 20, 200, 5, 5]), 100)
    assert merged.start.tolist() == [0, 40, 250, 250]
    assert merged.end.tolist() == [30, 240, 255, 255]
    assert merged.slices.tolist() == [2, 1, 1, 1]
    assert merged.busy.tolist() == [25, 200, 5, 5]
    assert longest.tolist() == [1, 2, 3, 4]


def test_merging_in_steps_equals_merging_at_once():
    length = np.random.default_rng(0).geometric(0.01, 5000)
    fine = slices(np.zeros(5000, int), np.cumsum(length + 7) - length, length)
    stepwise = merge_short(merge_short(fine, 128)[0], 512)[0]
    assert len(stepwise.start) < 2000
    assert all((a == b).all() for a, b in zip(stepwise, merge_short(fine, 512)[0], strict=True))
    assert (stepwise.slices.sum(), stepwise.busy.sum()) == (5000, length.sum())


def test_a_pile_merges_only_past_its_limit_and_keeps_the_longest_slice_s_numbers():
    pile, length = Pile(most_slices=100, most_blocks=10), np.r_[np.full(99, 5), 9]
    for batch in range(5):
        assert (pile.cell_ns is None) == (batch < 2)
        start = 1000 * batch + 10 * np.arange(100)
        pile.add(np.zeros(100, int), start, start + length, lambda rows: {"own": length[rows]})
    blocks = pile.contents()
    assert len(blocks["own"]) <= 20
    assert (blocks["slices"].sum(), blocks["busy"].sum()) == (500, 5 * length.sum())
    assert (blocks["own"] == blocks["longest"]).all()
