"""The page as a place to look into things: links, the address, selections, lanes and keys."""

from dataclasses import replace

import pytest

from gpugauge.model.causes import Cause, Line
from gpugauge.model.locations import Location, checksum
from gpugauge.model.source import Source
from tests.analysis.captures import ALL_REDUCE, add_source, kernel
from tests.reports.captures import dispatch, figures, measurements, training


@pytest.fixture
def train(tmp_path):
    return training(tmp_path / "train.gauge")


def tracks(seen):
    return seen.page.locator("#lane-names .track").all_inner_texts()


def test_a_row_marks_its_kernel_alone_and_the_matches_can_be_stepped_through(show, tmp_path):
    names = ["load", "void LoadWithCast<int>(int)", "void reduce<128, 4>(int)", "void reduce<512, 1>(int)"]
    work = [kernel(100 * n, 100 * n + 10 + n, name=names[n % 4], queue=f"stream {n % 3}") for n in range(12)]
    seen = show(add_source(tmp_path / "a.gauge", work=work))
    for link in seen.page.locator("#kernels tbody a").all():
        link.click()
        assert seen.words("#matches") == f"{link.inner_text()}: 3 of 3 matches"
        assert seen.page.locator("#kernels tr.current a").inner_text() == link.inner_text()
    assert "Start 800.000 µs" in seen.words("#selection")
    for key, place, start in (
        ("n", 1, "0 ns"),
        ("n", 2, "400.000 µs"),
        ("p", 1, "0 ns"),
        ("p", 3, "800.000 µs"),
    ):
        seen.press(key)
        assert (seen.words("#matches"), f"Start {start}" in seen.words("#selection")) == (
            f"load: {place} of 3 matches",
            True,
        )
    for typed, said in (
        (seen.page.inner_text("#kernels a >> text=128"), "3 matches"),
        ("reduce", "6 matches"),
        ("zzz", "Nothing in the timeline matches."),
    ):
        seen.page.fill("#highlight", typed)
        assert seen.words("#matches") == said
    seen.page.locator("#legend").get_by_text("load", exact=True).press("Enter")
    assert seen.words("#matches").endswith("3 matches")


def test_a_reload_and_the_back_button_bring_the_view_back(show, train):
    seen = show(train)
    whole = seen.in_view()
    seen.page.click("#kernels tbody a >> text=relu")
    seen.page.select_option("#colour-by", "name")
    seen.page.get_by_label("Pin calls of thread 9").click()
    seen.page.get_by_role("button", name="Steps").click()
    seen.page.click("#kernels th >> text=Total")
    seen.page.mouse.move(0, 0)

    def state():
        return seen.in_view(), seen.words("#selection"), seen.words("#kernels"), tracks(seen), seen.picture()

    before = state()
    assert before[0] != whole
    assert before[3][:2] == ["calls of thread 9 · train.py (1)", "stream 7"]
    seen.reload()
    assert state() == before
    seen.page.go_back()
    seen.page.wait_for_selector("#selection", state="hidden")
    assert seen.in_view() == whole


def test_an_address_from_another_page_does_no_harm(show, train):
    seen = show(train)
    whole = seen.in_view()
    wrong = (
        "view=x&slice=99,0,1&gap=0&range=1&colour=constructor&pin=77&collective=5&table-1-sort=99,1&work=no"
    )
    seen.page.evaluate(
        "(hash) => new Promise((done) => { onhashchange = done; location.hash = hash; })", wrong
    )
    assert (seen.in_view(), seen.words("#matches")) == (
        whole,
        "one collective: Nothing in the timeline matches.",
    )


def test_a_gap_says_what_the_host_was_doing_and_leads_to_the_line(show, train):
    seen = show(train)
    assert tracks(seen)[1:] == [
        "stream 7",
        "scopes of thread 9",
        "calls of thread 9",
        "stack samples of thread 9",
        "memory",
    ]
    assert seen.point_at("memory", 0.125).startswith("memory: 3 GiB")
    gap = seen.click_at("stream 7", 0.065)
    assert gap.startswith("GPU 0: Test GPU was idle for 6.2 ms")
    assert (
        "After relu Before gemm Next submitted 6.1 ms into the gap The host was at load (train.py:4) 6 ms"
        in gap
    )
    seen.page.click("#selection a >> text=load")
    assert seen.words("#matches") == "train.py:4: 1 of 20 matches"
    assert "__next__ torch/lib.py:70 load train.py:4 main train.py:2" in seen.words("#selection")


def test_work_leads_to_its_launch_and_its_whole_name_can_be_copied(show, train, tmp_path):
    seen = show(train)
    assert "Scope fwd/bwd Line train.py:8" in seen.click_at("stream 7", 0.038)
    seen.page.get_by_text("Its launch").click()
    assert seen.words("#selection").startswith("cudaLaunchKernel Its work")
    long_name = f"void gemm<{'float, ' * 300}int>(int)"
    seen = show(add_source(tmp_path / "long.gauge", work=[kernel(0, 5, name=long_name)]))
    seen.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    seen.click_at("stream 7", 0.5)
    seen.page.get_by_text("Copy").click()
    seen.page.get_by_text("Copied").wait_for()
    assert long_name in seen.page.evaluate("navigator.clipboard.readText()")


def test_where_no_launching_call_was_traced_the_times_of_submission_stand_in(show, tmp_path):
    work = [
        kernel(100, 200, 0, thread=9),
        kernel(200, 300, 0, thread=9),
        kernel(300, 400, 200, name="relu", thread=9),
    ]
    seen = show(add_source(tmp_path / "a.gauge", work=work))
    assert seen.click_at("launches of thread 9", 0.5).startswith("launch Its work")
    seen.page.get_by_text("Its work").click()
    assert seen.words("#selection").startswith("relu Its launch")
    seen.page.fill("#highlight", "launch")
    assert seen.words("#matches") == "2 matches"


def test_source_text_is_in_the_page_only_when_asked_for(show, train):
    for source in (False, True):
        seen = show(train, source=source)
        assert ("next(loader) # SECRET" in seen.click_at("stack samples", 0.01)) == source
        everything = seen.page.evaluate(
            """async () => {
                const packed = [...document.querySelectorAll("#timeline script, .chart")];
                const texts = packed.map((one) => inflate(one.dataset.packed ?? one.textContent).text());
                return Promise.all(texts);
            }"""
        )
        assert ("SECRET" in "".join([*everything, seen.page.content()])) == source


def test_a_range_is_measured_and_counts_overlap_once(show, small):
    seen = show(small)
    seen.page.mouse.move(*seen.place_of("stream 7", 0))
    seen.page.keyboard.down("Shift")
    seen.page.mouse.down()
    seen.page.mouse.move(*seen.place_of("stream 7", 0.55))
    seen.page.mouse.up()
    assert seen.words("#selection").startswith("A range of 5")
    assert "Busy for GPU 0 500 µs Running gemm 400 µs overlapping 200 µs" in seen.words("#selection")


def test_the_keyboard_reaches_slices_gaps_ranges_and_help(show, small):
    seen = show(small)
    seen.page.focus("#zoom-reset")
    seen.press("Tab")
    steps = [
        (["ArrowRight"], "gemm"),
        (["ArrowDown"], "overlapping"),
        (["ArrowDown", "ArrowRight"], "tiny 1"),
        (["g"], "GPU 0 was idle for 35 µs"),
        (["ArrowRight", "Shift+ArrowRight", "Shift+ArrowRight"], "A range of 85 µs"),
    ]
    for keys, title in steps:
        seen.press(*keys)
        assert seen.words("#selection h3") == title
    seen.press("Enter")
    assert seen.in_view() == "--from 658.7us --to 786.3us"
    seen.press("Escape")
    assert seen.words("#selection") is None
    seen.page.locator("#devices th", has_text="Span").focus()
    assert "with the gaps between them" in seen.words("#tooltip")


def test_w_zooms_at_the_pointer_the_tooltip_follows_and_the_wheel_scrolls_the_page(show, small):
    seen = show(small)
    assert seen.point_at("stream 7", 0.2).startswith("gemm")
    seen.press("w")
    assert [float(word[:-2]) for word in seen.in_view().split()[1::2]] == pytest.approx([100, 600], abs=1)
    seen.press(*"ddddd")
    assert seen.words("#tooltip") is None
    before = seen.in_view(), seen.page.evaluate("scrollY")
    seen.page.mouse.wheel(0, 120)
    seen.page.wait_for_function("(before) => scrollY > before", arg=before[1])
    assert seen.in_view() == before[0]


def test_lanes_fold_and_filter_and_the_box_grows(show, small):
    seen = show(small)
    seen.page.get_by_label("Fold stream 7").click()
    assert seen.point_at("stream 7", 0.45, 1) is None
    seen.page.fill("#lane-filter", "20")
    assert (tracks(seen), seen.point_at("stream 20", 0.602)[:6]) == (["stream 20"], "tiny 0")
    box = seen.page.locator("#lanes").bounding_box()
    seen.page.mouse.move(box["x"] + box["width"] - 5, box["y"] + box["height"] - 5)
    seen.page.mouse.down()
    seen.page.mouse.move(box["x"] + box["width"] - 5, box["y"] + box["height"] + 195)
    seen.page.mouse.up()
    seen.settle()
    assert seen.page.locator("canvas").bounding_box()["height"] == pytest.approx(box["height"] + 200, abs=4)


def test_one_marked_slice_shows_among_thousands_in_its_pixel(show, tmp_path):
    seen = show(
        add_source(
            tmp_path / "b.gauge",
            work=[
                kernel(n, n + 0.9 - (n == 44_444) / 2, name="rare" if n == 44_444 else "gemm")
                for n in range(90_000)
            ],
        )
    )
    seen.page.fill("#highlight", "rare")
    seen.settle()
    orange_pixels = """() => {
        const canvas = document.querySelector("canvas");
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        const orange = [...data.keys()].filter((at) => at % 4 === 0 && data[at] - data[at + 2] > 100);
        return new Set(orange.map((at) => (at / 4) % canvas.width)).size;
    }"""
    assert seen.page.evaluate(orange_pixels) == 1


def test_equal_last_levels_are_told_apart_in_the_legend(show, tmp_path):
    work = [kernel(10 * n, 10 * n + 9 - n, scope=f"model/layer {n}/attention/softmax") for n in range(3)]
    seen = show(add_source(tmp_path / "a.gauge", work=[*work, kernel(40, 41)]))
    labels = [f"layer {n}/attention/softmax" for n in range(3)]
    assert seen.page.locator("#legend button").all_inner_texts() == [*labels, "no scope"]
    assert "Scope none" in seen.point_at("stream 7", 0.99)


def test_a_collective_shows_on_all_ranks_with_who_waited_for_whom(show, tmp_path):
    for rank, late_us in enumerate((0, 700, 100)):
        work = [
            kernel(0, 100 + late_us),
            kernel(100 + late_us, 1000, 0, name=ALL_REDUCE, queue="comm", collective_sequence=1),
        ]
        add_source(tmp_path / "ranks.gauge", Source(rank=rank), work=work)
    seen = show(tmp_path / "ranks.gauge")
    seen.page.click("#ranks tbody a >> text=AllReduce")
    assert tracks(seen) == ["comm"] * 3
    waits = "rank 1 came last rank 2 waited 600 µs for rank 1 rank 0 waited 700 µs for rank 1"
    assert waits in seen.words("#selection")
    assert "Queued for 100 µs" in seen.words("#selection")


def test_steps_that_were_found_have_a_track_and_a_chart_s_point_leads_to_one(show, tmp_path):
    work = [
        kernel(1000 * n + 100 * at, 1000 * n + 100 * at + 90, name=name)
        for n in range(30)
        for at, name in enumerate("abcde")
    ]
    seen = show(add_source(tmp_path / "a.gauge", work=work))
    assert seen.point_at("1", 0.5).startswith("Step ")
    seen.draw_charts()
    seen.page.focus("[data-kind=frames]")
    seen.press("ArrowRight", "ArrowRight", "ArrowRight")
    seen.page.locator("[data-kind=frames] .hovertext", has_text="Step time: 1 ms").wait_for()
    seen.press("Enter")
    assert "Duration 1 ms" in seen.words("#selection")
    assert seen.words("#selection h3") == "Step 2"


@pytest.fixture
def explained(tmp_path):
    """Many equal small kernels on the spot of one long one, a copy, and a kernel with a cause."""
    cause = Cause("uncoalesced", "Each request moves 32 sectors.", "Read rows.", 50_000, Location("k.cu", 12))
    lines = (Line("k.cu", 12, 0.8, 0.1, {"long_scoreboard": 0.7, "wait": 0.1}),)
    small = [dispatch(n, f"small {n}", 1e3, 4e8, 1e6 / 3) for n in range(30)]
    long = [
        dispatch(30, "long", 500e3, 2e11, 5e8 / 3),
        replace(dispatch(31, "gather", 60e3, 2e8, 1.5e8), causes=(cause,), lines=lines),
        dispatch(32, "fill", 40e3, 0, 1e7),
    ]
    (source := tmp_path / "k.cu").write_text("\n" * 11 + "y = x[at];")
    measured = replace(figures(), dispatches=(*small, *long), checksums={"k.cu": checksum(source)})
    return measurements(tmp_path / "m.gauge", measured)


def test_the_roofline_keeps_long_kernels_on_top_and_leads_to_causes_stalls_and_a_comparison(show, explained):
    assert "y = x[at]" not in show(explained).page.evaluate(
        "JSON.stringify([...chartData.values()]) + document.body.textContent"
    )
    seen = show(explained, source=True)
    assert "Not shown: 1 of 33 dispatches" in seen.words(".roofline")
    seen.page.hover(".roofline [aria-label='small 0'] circle", force=True)
    assert seen.words("#tooltip").startswith("long Time 500 µs")
    seen.page.focus(".roofline [tabindex='0']")
    seen.press("ArrowRight", "Enter")
    shown = seen.words(".kernels .chart")
    assert (
        shown.index("Uncoalesced global")
        < shown.index("k.cu:12 y = x[at]; 80.0% waiting on memory 70%")
        < shown.index("Time 60 µs")
    )
    seen.page.select_option(".kernels select >> nth=1", "0.30")
    seen.reload()
    assert "Time 60 µs 500 µs ×8.33" in seen.words(".kernels .chart")


def test_kernels_of_two_measurements_go_side_by_side(show, tmp_path):
    old, new = (
        replace(figures(name), dispatches=(dispatch(0, "gemm", ns, 1e11, 1e8),))
        for name, ns in (("old", 400e3), ("new", 200e3))
    )
    seen = show(measurements(tmp_path / "m.gauge", old, new))
    seen.page.click("#measurement-0 tbody a >> nth=0")
    seen.page.select_option("#kernels-0 select >> nth=1", "1.0")
    shown = seen.words("#kernels-0 table")
    assert shown.startswith("#0 gemm of old #0 gemm of new Ratio Time 400 µs 200 µs ×0.5")
    assert "dram_bytes 100 M 100 M ×1" in shown


def test_a_search_prefers_whole_cells_and_says_when_it_finds_nothing(show, explained):
    panel = show(explained).page.locator(".panel", has_text="Evidence").first
    panel.locator("input").fill("memory")
    assert panel.locator("tbody tr:visible .name").all_inner_texts() == ["gather"]
    panel.locator("input").fill("zzz")
    assert "Nothing matches “zzz”." in panel.inner_text()


def test_a_narrow_page_keeps_names_in_sight_and_printing_draws_every_chart(show, train):
    page = show(train, width=683).page
    assert page.evaluate("document.documentElement.scrollWidth") <= 683
    page.eval_on_selector("#kernels .sideways", "(box) => (box.scrollLeft = 1000)")
    assert page.eval_on_selector("#kernels .sideways", "(box) => box.scrollLeft") > 0
    assert page.locator("#kernels td.name").first.bounding_box()["x"] > 0
    assert page.locator("[data-kind=frames] svg").count() == 0
    page.evaluate(
        "addEventListener('beforeprint', () => (self.drawn = document.querySelectorAll('.scatter').length))"
    )
    page.pdf()
    assert page.evaluate("drawn") == 2


def test_a_finding_leads_to_its_line_and_the_budget_is_one_bar(show, train):
    seen = show(train, source=True)
    assert "train.py:4 in load return next(loader)" in seen.words(".finding >> nth=0")
    parts = seen.page.eval_on_selector_all(
        ".budget div span", "all => all.map((one) => Number(one.style.flexGrow))"
    )
    assert (sum(parts), max(parts)) == pytest.approx((1, 0.6), abs=0.02)
    seen.page.click(".finding a >> nth=0")
    assert seen.words("#matches").startswith("train.py:4: ")
    assert "load" in seen.words("#selection")


def test_the_flame_graph_zooms_chooses_a_time_and_leads_to_the_timeline(show, train):
    seen = show(train)
    frames = seen.page.locator(".frames button")
    assert frames.all_inner_texts()[:3] == ["all", "main (train.py:2)", "load (train.py:4)"]
    seen.page.get_by_label("library frames").check()
    seen.page.select_option("#flame select", "gpu")
    assert frames.all_inner_texts()[2:] == [
        "step (train.py:8)",
        "gemm",
        "step (train.py:9)",
        "item (torch/lib.py:70)",
        "relu",
    ]
    frames.first.focus()
    seen.press("ArrowDown", "ArrowDown")
    assert "GPU time 58 ms" in seen.words("#tooltip")
    seen.press("Enter")
    seen.reload()
    assert frames.all_inner_texts()[2:] == ["step (train.py:8)", "gemm"]
    seen.page.click("#flame a")
    assert seen.words("#selection h3") == "gemm"
