import threading

from gpugauge.backends.cuda.counters import session as sessions


class Session:
    def __init__(self):
        self.closed = threading.Event()

    def close(self):
        assert not self.closed.is_set()
        self.closed.set()


def test_a_session_is_kept_while_the_program_works_and_closed_once_it_is_idle(monkeypatch):
    cpu = {"seconds": 0.0, "each_look": 1.0}

    class Clock:
        def process_time():
            cpu["seconds"] += cpu["each_look"]
            return cpu["seconds"]

    monkeypatch.setattr(sessions, "time", Clock)
    cache, session = sessions.SessionCache(idle_s=0.005), Session()
    cache.keep(session)
    assert not session.closed.wait(0.1)
    cpu["each_look"] = 0.0
    assert session.closed.wait(10)
    assert cache.take() is None


def test_a_session_that_was_taken_is_left_alone():
    cache, session = sessions.SessionCache(idle_s=60), Session()
    cache.keep(session)
    assert cache.take() is session
    cache.release()
    assert not session.closed.is_set()
    cache.keep(session)
    cache.release()
    assert session.closed.is_set()
