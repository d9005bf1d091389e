import asyncio
import itertools
import threading

import pytest

import gpugauge as gg
from gpugauge.model.scopes import ScopeLog


def counting_log():
    marks = itertools.count()
    return ScopeLog(lambda commands: next(marks))


def ranges(log):
    return [(path, begin, end) for path, _, begin, end, _ in log.take_closed()]


def test_paths_nest_from_where_the_log_began():
    log = counting_log()
    with gg.scope("before"), log.listening(), gg.scope("a"), gg.scope("b"), gg.scope("b"):
        pass
    assert ranges(log) == [("a/b/b", 2, 3), ("a/b", 1, 4), ("a", 0, 5)]


def test_decorated_functions_and_coroutines_are_scoped_while_they_run():
    @gg.scope("inner")
    def inner():
        return 7

    @gg.scope("outer")
    async def outer():
        return inner()

    log = counting_log()
    with log.listening():
        assert asyncio.run(outer()) == 7
    assert ranges(log) == [("outer/inner", 1, 2), ("outer", 0, 3)]


def test_threads_have_stacks_of_their_own():
    log = counting_log()
    with log.listening(), gg.scope("main"):
        worker = threading.Thread(target=gg.scope("worker")(lambda: None))
        worker.start()
        worker.join()
    assert ranges(log) == [("worker", 1, 2), ("main", 0, 3)]


def test_a_decorator_without_a_name_is_refused():
    with pytest.raises(gg.InputError, match="needs a name"):
        gg.scope(print)
