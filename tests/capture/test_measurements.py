from dataclasses import replace

import gpugauge as gg
from gpugauge.capture.measurements import read_measurements
from gpugauge.model.causes import Cause, Line
from gpugauge.model.locations import Location
from tests.simulated import Simulated


def test_causes_and_lines_are_stored(tmp_path):
    on = Simulated()
    measured = gg.measure(lambda: (on.launch(1000, "plain"), on.launch(9000, "gather")), on=on, iterations=4)
    plain, gather = measured.dispatches
    gather = replace(
        gather,
        graph=2,
        local_bytes=64,
        occupancy=0.25,
        occupancy_limit="registers",
        stalls={"long_scoreboard": 0.5, "selected": 0.375, "wait": 0.125},
        lines=(
            Line("k.py", 6, 0.625, 0.125, {"long_scoreboard": 0.5, "selected": 0.125}),
            Line("k.py", 8, 0.25, 0.75, {"selected": 0.25}),
        ),
        causes=(
            Cause("uncoalesced", "8 sectors", "Swap the indices.", 4000, Location("k.py", 6, "gather")),
            Cause("spills", "64 bytes", "Use smaller tiles.", None),
        ),
    )
    figures = replace(measured.figures, dispatches=(plain, gather), checksums={"k.py": "10-0badf00d"})
    capture = gg.open(replace(measured, figures=figures).save(tmp_path / "m.gauge"))
    assert [stored.figures for stored in read_measurements(capture.reader)] == [figures]
    assert capture.table("causes")["kind"].to_pylist() == ["uncoalesced", "spills"]
