"""`gpugauge counters`, against NVIDIA's real catalogue and on WebGPU."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUPTI is installed only on Linux")

ELEVEN = (
    "gpu__time_duration.sum,sm__cycles_elapsed.max,dram__bytes_read.sum,dram__bytes_write.sum,"
    "lts__t_sector_hit_rate.pct,sm__throughput.avg.pct_of_peak_sustained_elapsed,"
    "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed,sm__warps_active.avg.pct_of_peak_sustained_active,"
    "smsp__inst_executed.sum,sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed,"
    "sm__ctas_launched.sum"
)


def names(listing):
    return [counter["name"] for counter in listing["counters"]]


def test_lists_a_chip_without_a_gpu(cli):
    listing = cli("counters", "--chip", "gh100", "--json").json()
    assert len(listing["counters"]) > 3000
    assert listing["passes"] is None
    by_name = {counter["name"]: counter for counter in listing["counters"]}
    assert by_name["dram__bytes_read.sum"] == {
        "name": "dram__bytes_read.sum",
        "group": "dram",
        "description": "# of bytes read from DRAM",
        "unit": "byte",
        "value_type": "uint64",
        "combine": "sum",
        "range": None,
        "max_active": 88,
    }
    hit_rate = by_name["lts__t_sector_hit_rate.pct"]
    assert (hit_rate["combine"], hit_rate["range"], hit_rate["unit"]) == ("ratio", [0, 100], "percent")


@pytest.mark.parametrize(
    "pattern",
    ["BYTES_READ", "dram*read*", "^dram.*_read", "bytes read from", "memory", "dram__bytes_read.sum"],
)
def test_searches(cli, pattern):
    found = names(cli("counters", pattern, "--chip", "GH100", "--json").json())
    assert "dram__bytes_read.sum" in found
    assert "sm__ctas_launched.sum" not in found


def test_a_search_without_a_match_names_the_nearest(cli):
    done = cli("counters", "dram__byts_read(", "--chip", "GH100", "--json")
    assert done.json()["counters"] == []
    assert "dram__bytes_read.sum" in done.err


@pytest.mark.parametrize(
    ("plan", "passes"), [("dram__bytes_read.sum, dram__bytes_write.sum", 1), (ELEVEN, 8)]
)
def test_plans(cli, plan, passes):
    planned = cli("counters", "--chip", "GH100", "--plan", plan, "--json").json()
    assert planned["passes"] == passes
    assert names(planned) == [*plan.replace(" ", "").split(","), "cycles"]
    assert f"in {passes} pass" in cli("counters", "--chip", "GH100", "--plan", plan).out


def test_presets_use_the_names_of_the_chip(cli):
    for chip, expected in (("GH100", "dram__bytes_read.sum"), ("GB202", "dram__bytes_op_read.sum")):
        assert expected in names(cli("counters", "--chip", chip, "--plan", "memory", "--json").json())


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--chip", "GH100", "--plan", "dram__byte_read.avg.per_second"], "dram__bytes_read.avg.per_second"),
        (["--chip", "GH100", "--plan", "dram__bytes_read"], "are: dram__bytes_read.sum"),
        (["--chip", "GH100", "--plan", "dram__bytes_read.pct"], "are: dram__bytes_read.sum"),
        (["--chip", "GH100", "--plan", "memroy"], "are: memory"),
        (["--chip", "GH100", "--plan", "\x1b[2J"], "\\x1b[2J"),
        (["--chip", "GH100", "--plan", ","], "takes presets"),
        (["--chip", "GH100", "--plan", "memory,", "compute"], "not both"),
        (["--chip", "H100"], "GH100"),
        (["--chip", "GV11B"], "no counters for GV11B"),
        (["--chip", "GH100", "--backend", "vulkan"], "NVIDIA chip"),
        (["--backend", "metal"], "webgpu"),
    ],
)
def test_bad_input(cli, arguments, expected):
    done = cli("counters", *arguments)
    assert (done.status, done.out) == (2, "")
    assert expected in done.err
