import pytest

import gpugauge as gg
from gpugauge.model.source import Source
from tests.analysis.captures import add_source, kernel
from tests.importers.ftrace_files import Event, as_text
from tests.parallel.rank_files import FAILS_WHEN_READ, kernels_by_rank, rank_trace, write_ranks


@pytest.fixture
def ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_ranks(tmp_path / "ranks", 2)


def test_info_has_the_documented_keys(cli, ranks):
    info = cli("info", ranks, "--json").json()
    assert (info["format"], info["version"], info["rows"]["work"]) == ("gpugauge", 1, 6)
    for source in info["sources"]:
        assert {"host", "os", "devices", "records", "lost", "frames", "complete"} <= source.keys()
        assert {"name", "vendor_id", "driver"} <= source["devices"][0].keys()


def test_info_lists_many_sources_a_line_each(cli, tmp_path):
    lines = cli("info", write_ranks(tmp_path, 5)).out.splitlines()
    assert [line.split()[:2] for line in lines[-5:]] == [[f"rank-{n}.json.gz", str(n)] for n in range(5)]


def test_names_stay_text_on_the_terminal(cli, tmp_path):
    path = tmp_path / "[bold]\x1b[2J.json"
    path.write_bytes(rank_trace(0).replace(b'"k0"', b'"[red]\\u001b[31m"'))
    assert "[bold]\\x1b[2J.json" in cli("info", path).out
    assert "[red]\\x1b[31m" in cli("sql", path, "select name from work").out


def test_sql_prints_aligned_rows(cli, ranks):
    query = "select name, sum(end_ns - start_ns) as ns, null as x from work group by 1 order by 1 limit 2"
    assert cli("sql", ranks, query).out.splitlines() == [
        "name     ns  x",
        "----  -----  ----",
        "k0    21000  null",
        "k1    21000  null",
    ]


def test_sql_json_keeps_every_column_and_digit(cli, ranks):
    query = "select 1 a, 2 a, 9007199254740993::hugeint big, 'nan'::double n, [1, 2] l, 'x\ny' t"
    assert cli("sql", ranks, query, "--json").json() == [
        {"a": 1, "a_1": 2, "big": 9007199254740993, "n": None, "l": [1, 2], "t": "x\ny"}
    ]
    assert cli("sql", ranks, "select * from frames", "--json").json() == []
    many = cli("sql", ranks, "select * from range(40000) t(n)", "--json").json()
    assert many == [{"n": n} for n in range(40_000)]


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_sql_prints_dates_blobs_and_structs(cli, ranks, flags):
    query = "select date '2024-05-06', now(), interval 1 day, 'ab'::blob, {'x': 1}, map {1: 2}, uuid()"
    assert "2024-05-06" in cli("sql", ranks, query, *flags).out


@pytest.mark.parametrize("query", ["select nothing from work", " "])
def test_a_bad_query_exits_2(cli, ranks, query):
    done = cli("sql", ranks, query)
    assert (done.status, done.out, done.err[:16]) == (2, "", "error: The query")


def test_sql_warns_of_a_cut_trace_on_stderr(cli, tmp_path):
    (tmp_path / "cut.json").write_bytes(rank_trace(0)[:-30])
    done = cli("sql", tmp_path / "cut.json", "select count(*) as n from work", "--json")
    assert done.json() == [{"n": 2}]
    assert done.err.startswith("warning: ")


def test_import_stores_one_capture_and_summarises_it(cli, ranks):
    done = cli("import", *ranks.iterdir(), "-o", "job.gauge", "--json")
    assert done.json()["work_count"] == 6
    assert "gpugauge summary job.gauge" in done.err
    assert kernels_by_rank(gg.open("job.gauge")) == {0: 3, 1: 3}


def test_the_default_output_is_a_fresh_one(cli, ranks, tmp_path):
    assert [cli("import", ranks).status for _ in range(2)] == [0, 0]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ranks", "ranks-2.gauge", "ranks.gauge"]


def test_import_overwrites_only_a_capture_and_only_with_force(cli, ranks):
    cli("import", ranks / "rank-0.json.gz", "-o", "job.gauge")
    assert cli("import", ranks, "-o", "job.gauge").status == 2
    assert cli("import", ranks, "-o", ranks, "--force").status == 2
    assert cli("import", ranks / "rank-0.json.gz", "-o", ranks / "rank-0.json.gz", "--force").status == 2
    assert cli("import", ranks, "-o", ranks / "rank-0.json.gz", "--force").status == 2
    assert cli("import", "job.gauge", ranks / "rank-1.json.gz", "-o", "job.gauge", "--force").status == 0
    assert kernels_by_rank(gg.open("job.gauge")) == kernels_by_rank(gg.open(ranks)) == {0: 3, 1: 3}


def test_a_failed_import_keeps_the_old_capture_and_leaves_nothing_new(cli, ranks, tmp_path):
    cli("import", ranks, "-o", "job.gauge")
    (ranks / "rank-2.json").write_bytes(FAILS_WHEN_READ)
    done = cli("import", ranks, "-o", "job.gauge", "--force")
    assert (done.status, "rank-2.json" in done.err) == (2, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job.gauge", "ranks"]
    assert kernels_by_rank(gg.open("job.gauge")) == {0: 3, 1: 3}


def test_a_trace_without_gpu_work_imports_and_has_info_but_no_summary(cli, tmp_path):
    path = tmp_path / "cpu.txt"
    path.write_bytes(as_text([Event(1, 0, 100, "sched_waking", {"comm": "x"})]))
    done = cli("import", path, "-o", tmp_path / "cpu.gauge")
    assert (done.status, "trace-cmd record" in done.err) == (0, True)
    assert cli("info", path, "--json").json()["sources"][0]["records"] == 1
    done = cli("summary", path)
    assert (done.status, "trace-cmd record" in done.err) == (2, True)


def test_sql_spells_lists_texts_and_nulls_alike_in_bulk(cli, ranks):
    values = "([1, 2], [3, null], 'a\"' || chr(10), 1.0::double, true, null)"
    values += ", (null, [], null, 'nan', null, null)"
    query = f"from (values {values}) t(grid, holes, name, x, flag, nothing)"
    assert cli("sql", ranks, query, "--json").json() == [
        {"grid": [1, 2], "holes": [3, None], "name": 'a"\n', "x": 1.0, "flag": True, "nothing": None},
        {"grid": None, "holes": [], "name": None, "x": None, "flag": None, "nothing": None},
    ]
    assert cli("sql", ranks, query).out.splitlines()[2].startswith('[1, 2]  [3, None]  a"\\n ')
    assert cli("sql", ranks, "select null as n from range(2)", "--json").json() == [{"n": None}] * 2
    assert cli("sql", ranks, "select null as n from range(2)").out.split() == ["n", "----", "null", "null"]


def test_info_gives_each_api_its_own_version(cli, tmp_path):
    source = Source(api="CUDA, Vulkan", api_version="13.0, 1.4.312")
    path = add_source(tmp_path, source=source, work=[kernel(0, 1)])
    assert "CUDA 13.0, Vulkan 1.4.312" in cli("info", path).out
