from collections import Counter
from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from gpugauge.backends.opengl.amd import Demand, pack_groups
from gpugauge.backends.opengl.intel import cover

quick = settings(derandomize=True, max_examples=100, deadline=None)


@quick
@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 4), st.sampled_from([None, 0, "a", "b"]))))
def test_packing_keeps_every_limit_in_the_fewest_passes(groups):
    demands = [Demand([(g, i) for i in range(n)], limit, key) for g, (n, limit, key) in enumerate(groups)]
    passes = pack_groups(demands)
    assert sorted(name for part in passes for name in part) == [n for d in demands for n in d.names]
    for part in passes:
        used = Counter(group for group, _ in part)
        assert all(count <= demands[group].max_active for group, count in used.items())
        assert len({demands[group].setting for group in used} - {None}) <= 1

    def needs(setting):
        return max((-(-n // limit) for n, limit, key in groups if key == setting), default=0)

    assert len(passes) == max(needs(None), needs(0) + needs("a") + needs("b"))


@quick
@given(st.dictionaries(st.text("abc", max_size=3), st.frozensets(st.integers(0, 6), min_size=1, max_size=3)))
def test_no_fewer_sets_cover_the_counters(homes):
    taken = cover(homes)
    assert sorted(name for names in taken.values() for name in names) == sorted(homes)
    assert all(one in homes[name] for one, names in taken.items() for name in names)
    for fewer in combinations(range(7), len(taken) - 1) if taken else ():
        assert not all(sets.intersection(fewer) for sets in homes.values())
