"""What is asked of CUPTI, and in which order, on a stand-in that notes its state after each call."""

from ctypes import c_void_p

import pytest

from gpugauge.backends.cuda import submits
from gpugauge.backends.cuda.calls import Detail

SUBSCRIBER = c_void_p(1)
COPY, LAUNCH, OTHER = range(1, 4)
TRACED = [set(), {COPY}, {COPY, LAUNCH}, {COPY, LAUNCH, OTHER}]


class Cupti:
    def __init__(self):
        self.functions = self
        self.stamps, self.alarms, self.records, self.states = False, set(), set(), []

    def call(self, name, *arguments):
        if name == "cuptiActivityEnableLatencyTimestamps":
            self.stamps = arguments[0]
        elif name == "cuptiActivityEnable":
            self.records = set(TRACED[-1])
        elif name == "cuptiActivityDisable":
            self.records = set()
        self.note()

    def cuptiEnableCallback(self, on, subscriber, domain, number):
        assert subscriber is SUBSCRIBER
        self.alarms = self.alarms | {number} if on else self.alarms - {number}
        self.note()

    def cuptiActivityEnableRuntimeApi(self, number, on):
        self.records = self.records | {number} if on else self.records - {number}
        self.note()

    cuptiActivityEnableDriverApi = cuptiActivityEnableRuntimeApi

    def note(self):
        self.states.append((self.stamps, self.alarms, self.records))


@pytest.fixture
def cupti(monkeypatch):
    made = Cupti()
    monkeypatch.setattr(submits, "cupti", lambda: made)
    monkeypatch.setattr(submits, "traced", lambda kind, detail: TRACED[detail])
    return made


def test_no_launch_or_copy_goes_unseen_while_the_detail_changes(cupti):
    switches = submits.Submits()
    switches.switch(Detail.WORK, SUBSCRIBER)
    assert cupti.states.pop() == (True, {COPY}, set())
    cupti.states.clear()
    switches.switch(Detail.LAUNCHES, SUBSCRIBER)
    assert cupti.states[-1] == (False, set(), {COPY, LAUNCH})
    switches.switch(Detail.WORK, SUBSCRIBER)
    for stamps, alarms, records in cupti.states:
        assert stamps or LAUNCH in records
        assert COPY in alarms | records
    switches.switch(None, None)
    assert cupti.states[-1] == (False, set(), set())


def test_records_take_the_place_of_stamps_before_those_use_much_memory(cupti):
    switches = submits.Submits()
    switches.switch(Detail.WORK, None)
    assert [switches.count(200_000) for _ in range(2)] == [False, True]
    for _ in range(2):
        switches.switch(Detail.WORK, SUBSCRIBER)
        assert cupti.states[-1] == (False, set(), {COPY, LAUNCH})
        assert not switches.count(1)
        switches.switch(None, None)
        assert cupti.states[-1] == (False, set(), set())
