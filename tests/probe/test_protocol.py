"""What is declared both in C and in Python, and the texts that a collector keeps."""

import ctypes
import struct

from gpugauge.probe import allocator, build, guest, keys, operators, protocol, scope_listener
from gpugauge.probe.protocol import Blob, Call, Ring, Row, Want
from tests.probe.stand_in import check_facts


def test_the_probe_and_python_agree(tmp_path):
    structs = [protocol.Header, protocol.RingState, protocol.PythonLayout, protocol.Settings]
    facts = []
    for name, declared in {
        **{each.__name__: each for each in structs},
        "TorchLayout": operators._Layout,
    }.items():
        facts.append(f"sizeof({name}) == {ctypes.sizeof(declared)}")
        facts += [f"offsetof({name}, {f}) == {getattr(declared, f).offset}" for f, _ in declared._fields_]
    facts += [f"offsetof(Row, {name}) == {offset}" for name, (_, offset) in protocol.ROW.fields.items()]
    only_pythons = {"FRAME", "KERNELS", "SERIAL_KERNELS", "TRANSFERS"}
    for numbers in (Blob, Call, Ring, Row, Want):
        named = (each for each in numbers if each.name not in only_pythons)
        facts += [f"{numbers.__name__.upper()}_{each.name} == {each.value}" for each in named]
    facts += [f"{name} == {getattr(protocol, name)}" for name in ("VERSION", "RECORD_BYTES", "HELPER")]
    facts += [f"{name} == {getattr(guest, name)}" for name in ("GOING_ON", "ENDING")]
    check_facts(tmp_path, ["ranges.c"], facts, [build.FOLDER])
    assert (scope_listener.BEGIN, scope_listener.END, scope_listener.FRAME) == (Row.BEGIN, Row.END, Row.FRAME)
    assert (allocator.BLOCK, allocator.REFUSAL) == (Row.BLOCK, Row.REFUSAL)


def test_a_program_that_makes_new_names_without_end_does_not_fill_the_collector(tmp_path, python):
    code = """
from gpugauge.backends.cuda.control import probe_settings
from gpugauge.probe.channel import Channel, functions
from gpugauge.probe.keys import Keys
from gpugauge.probe.protocol import Row, Want
channel, keys, most = Channel.open(probe_settings(Want.RANGES, for_collector=False)), Keys(), 0
for first in range(0, 400_000, 50_000):
    names = [b"step %d" % n for n in (*range(first, first + 50_000), *range(300))]
    for name in names: functions().gg_mark(Row.BEGIN, 0, name, 0)
    delivery = channel.take()
    keys.add(delivery.blobs)
    assert [keys.texts[key] for key in delivery.rows["text"].tolist()] == names
    keys.forget_old_texts()
    most = max(most, len(keys.texts))
print(most)
"""
    done = python("-c", code)
    assert int(done.out or 0) in range(1, 270_000), done.err


def test_code_that_was_caught_while_it_was_freed_is_left_out():
    torn = struct.pack("8Q", 2**32 - 5, 0, 0, 0, 0, 0, 0, 0)
    found = keys.Keys()
    found.add(struct.pack("IIQ", Blob.CODE, len(torn), 7) + torn)
    assert found.codes == {}
