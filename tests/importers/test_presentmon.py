import pytest
from hypothesis import given, settings

import gpugauge as gg
from gpugauge.model.errors import InputError
from tests.importers.profiler_files import contents, damaged, gives_rows_or_an_input_error, opened, rows

MS = 1_000_000
WHO = "Application,ProcessID,SwapChainAddress,SyncInterval"
COLUMNS = "start_ns end_ns cpu_busy_ns cpu_wait_ns gpu_busy_ns display_ns displayed_for_ns dropped"
# Three frames of 16, 20 and 16 ms. The second never reaches the screen.
FRAMES = [
    (0, 16 * MS, 15 * MS, 1 * MS, 4_250_000, 25 * MS, 35 * MS, False),
    (16 * MS, 36 * MS, 18 * MS, 2 * MS, 5 * MS, None, None, True),
    (36 * MS, 52 * MS, 15 * MS, 1 * MS, 6 * MS, 60 * MS, None, False),
]


def table(columns, times, *lines):
    body = (f"game.exe,40,0x00AB,1,{time},{line}\n" for time, line in zip(times, lines, strict=True))
    return f"{WHO},{columns}\n{''.join(body)}"


def version_2(time="CPUStartTime", times=(1000, 1016, 1036)):
    columns = f"{time},FrameTime,CPUBusy,CPUWait,GPUBusy,DisplayLatency,DisplayedTime"
    return table(columns, times, "16,15,1,4.25,25,35", "20,18,2,5,NA,NA", "16,15,1,6,24,NA")


def current(time="TimeInMs", times=(1015, 1034, 1051)):
    columns = f"{time},MsBetweenPresents,MsCPUBusy,MsCPUWait,MsGPUBusy,MsUntilDisplayed"
    return table(columns, times, "16,15,1,4.25,10", "19,18,2,5,NA", "17,15,1,6,9")


VERSION_1 = table(
    "TimeInSeconds,msBetweenPresents,msInPresentAPI,msGPUActive,msUntilDisplayed,Dropped",
    (1.015, 1.034, 1.051),
    *("15,1,4.25,10,0", "19,2,5,0,1", "17,1,6,9,0"),
)
FORMS = {
    "2.0": version_2(),
    "a 10 MHz counter": version_2("CPUStartQPC", (10**12, 10**12 + 160_000, 10**12 + 360_000)),
    "a 3 MHz counter": version_2("CPUStartQPC", (500, 48_500, 108_500)),
    "dates": version_2(
        "CPUStartDateTime", [f"2024-3-9 {t}" for t in ("9:59:59.99", "10:00:00.006", "10:00:00.026")]
    ),
    "current": current(),
    "milliseconds that are called seconds": current("TimeInSeconds"),
    "decimal commas": current("TimeInSeconds", (1.015, 1.034, 1.051)).replace(",", ";").replace(".", ","),
    "spaces": current().replace(",", ", "),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_frames(tmp_path, form):
    capture = opened(tmp_path, FORMS[form])
    assert rows(capture, "frames", COLUMNS) == FRAMES
    assert set(rows(capture, "frames", "pid stream sync_interval")) == {(40, "0xAB", 1)}


def test_version_1_does_not_know_when_its_first_frame_began(tmp_path):
    capture = opened(tmp_path, VERSION_1)
    assert rows(capture, "frames", COLUMNS) == [*FRAMES[1:], (None, FRAMES[0][1], None, *FRAMES[0][3:])]
    assert capture.sources[0].processes[0].name == "game.exe"


def test_what_was_not_tracked_is_unknown(tmp_path):
    capture = opened(tmp_path, table("TimeInSeconds,msBetweenPresents", (1, 1.016), "16", "16"))
    assert rows(capture, "frames", "gpu_busy_ns cpu_wait_ns display_ns dropped") == [(None,) * 4] * 2


def test_rows_may_end_before_the_columns_that_describe_the_machine(tmp_path):
    header, first, *others = VERSION_1.splitlines()
    ocat = "\n".join([f"{header},Motherboard,OS,Comment", f'{first},"Board, Inc.",Windows', *others])
    assert contents(opened(tmp_path, ocat)) == contents(opened(tmp_path, VERSION_1, "plain"))
    with_comment = ocat.replace("Windows", 'Windows,"two\nlines"')
    assert contents(opened(tmp_path, with_comment, "comment")) == contents(opened(tmp_path, ocat))
    with pytest.raises(InputError, match="has 9 fields, not 10"):
        opened(tmp_path, ocat.replace(",5,0,1", ",0,1"))


def test_an_error_cell_is_unknown(tmp_path):
    capture = opened(tmp_path, VERSION_1.replace("6,9,0", "Error,9,Error"))
    assert rows(capture, "frames", "gpu_busy_ns dropped")[:2] == [(5 * MS, True), (None, None)]


@pytest.mark.parametrize("named", ["FrameType", "NotTracked"])
def test_generated_frames_count_as_shown_and_not_as_rendered(tmp_path, named):
    columns = f"CPUStartTime,{named},FrameTime,CPUBusy,CPUWait,GPUBusy,DisplayLatency,DisplayedTime"
    pair = ["AMD AFMF,0,0,0,0,25,10", "Application,20,19,1,18,35,10"]
    capture = opened(tmp_path, table(columns, [20 * (row // 2) for row in range(20)], *pair * 10))
    (stream,) = capture.summary().frames
    assert (stream.count, stream.fps, stream.time.median_ns, stream.gpu_busy.median_ns) == (
        10,
        50,
        20 * MS,
        18 * MS,
    )
    assert (stream.displayed_count, stream.displayed_fps, stream.displayed_low_1_percent_fps) == (
        20,
        100,
        100,
    )


@pytest.mark.parametrize(
    ("name", "fps"),
    [("ocat_short_rows", 100), ("presentmon_dropped_error", 100), ("presentmon_frame_generation", 50)],
)
def test_files_from_the_field(shared, name, fps):
    (stream,) = gg.open(shared / f"field/small/{name}.csv").summary().frames
    assert (stream.count, stream.fps, stream.displayed_fps) == (40, fps, 100)


def test_a_row_without_a_time_is_counted_as_lost(tmp_path):
    capture = opened(tmp_path, version_2(times=(1000, "NA", 1036)))
    assert (len(capture.table("frames")), capture.sources[0].lost) == (2, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (version_2("CPUStartQPC", ["1.23457E+12"] * 3), "spreadsheet rounds"),
        (version_2("CPUStartDateTime", ["09.03.2024 10:00"] * 3), "date and time with fractions"),
        (version_2() + "Total,,,,3052,52,48,4,15,49,35\n", "ProcessID of data row 4"),
        (version_2("Something"), "lacks a time"),
    ],
    ids=["ruined counter", "ruined date", "totals", "no time"],
)
def test_what_would_give_wrong_figures_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        opened(tmp_path, text)


@settings(derandomize=True, max_examples=250, deadline=None)
@given(
    damaged(VERSION_1.encode())
    | damaged(FORMS["a 3 MHz counter"].encode())
    | damaged(FORMS["dates"].encode())
)
def test_damaged_bytes_give_rows_or_an_input_error(data):
    gives_rows_or_an_input_error("presentmon", data)


def test_a_whole_frame_log_has_no_warning(shared):
    assert gg.open(shared / "traces/presentmon/case0_v2.csv").summary().warnings == []
