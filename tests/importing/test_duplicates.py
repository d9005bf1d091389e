import shutil

import pytest

import gpugauge as gg
from tests.importers.profiler_files import kernel, kineto, launch, sqlite
from tests.importers.test_presentmon import version_2
from tests.importers.test_rocpd import VERSION_3

NOW = 1_700_000_000_000_000


def events(rank, pid=lambda own: own, start=NOW):
    made = [launch(start, 1, pid=10 + rank), kernel("gemm", start + 5 + rank, 80, 1)]
    return [{**each, "pid": pid(each["pid"])} for each in made]


def write(folder, name, events, **header):
    (folder / name).write_text(kineto(events, **header))


def files(capture):
    return [source.file for source in capture.sources]


@pytest.mark.parametrize(
    ("pid", "kept"),
    [
        (lambda rank, own: f"[TP0{rank}] {own}", ["0.json", "1.json"]),
        (lambda rank, own: own + 1000 * rank, ["merged.json"]),
    ],
    ids=["labelled", "shifted"],
)
def test_ranks_beside_their_merged_file_count_once(tmp_path, pid, kept):
    base = {"baseTimeNanoseconds": 220 * 7_889_238 * 10**9}
    for rank in range(2):
        write(tmp_path, f"{rank}.json", events(rank, start=5e9), distributedInfo={"rank": rank}, **base)
    merged = [each for rank in range(2) for each in events(rank, lambda own: pid(rank, own), 5e9)]  # noqa: B023
    write(tmp_path, "merged.json", merged, distributedInfo={"rank": 0})
    capture = gg.open(tmp_path)
    assert (files(capture), capture.summary().work_count) == (kept, 2)
    assert any("same run" in warning for source in capture.sources for warning in source.warnings)


def test_one_run_in_two_formats_is_kept_in_the_one_that_holds_more(tmp_path):
    (tmp_path / "run_results.db").write_bytes(
        sqlite(VERSION_3.replace(", 1200, 1300,", f", {NOW}, {NOW + 9},"))
    )
    header = "Agent_Id,Queue_Id,Kernel_Name,Start_Timestamp,End_Timestamp"
    (tmp_path / "out_kernel_trace.csv").write_text(f"{header}\nAgent 2,1,_Z4gemm,{NOW},{NOW + 9}\n")
    assert files(gg.open(tmp_path)) == ["run_results.db"]


def test_a_copy_under_another_name_counts_once_even_if_it_was_imported_before(tmp_path):
    write(tmp_path, "a.json", events(0))
    shutil.copy(tmp_path / "a.json", tmp_path / "copy of a.json")
    assert len(gg.open(tmp_path).table("work")) == 1
    saved = gg.open(tmp_path / "a.json").save(tmp_path / "out/a.gauge")
    assert len(gg.open(saved, tmp_path / "a.json").table("work")) == 1


def test_a_copy_of_a_frame_log_counts_once(tmp_path):
    header, *lines = version_2().splitlines()
    log = [header, *(lines[0].replace(",1000,", f",{1000 + 16 * frame},") for frame in range(20))]
    for name in ("a.csv", "b.csv"):
        (tmp_path / name).write_text("\n".join(log))
    assert len(gg.open(tmp_path).table("frames")) == 20


@pytest.mark.parametrize(
    ("second", "header"),
    [
        (events(0, start=NOW + 10**6), {}),
        (events(0), {"host_name": "other"}),
        ([{**each, "name": "relu"} for each in events(0)], {}),
    ],
    ids=["later", "other host", "other kernel"],
)
def test_runs_that_are_only_alike_both_count(tmp_path, second, header):
    write(tmp_path, "a.json", events(0), host_name="one")
    write(tmp_path, "b.json", second, **header)
    assert files(gg.open(tmp_path)) == ["a.json", "b.json"]


def test_files_that_share_only_some_gpus_are_refused(tmp_path):
    for name, ranks in (("a.json", (0, 1)), ("b.json", (2, 1))):
        shifted = [each for rank in ranks for each in events(rank, lambda own: own + 1000 * rank)]  # noqa: B023
        write(tmp_path, name, shifted)
    with pytest.raises(gg.InputError, match="share some GPUs of one run"):
        gg.open(tmp_path)
