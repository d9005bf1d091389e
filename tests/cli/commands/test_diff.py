import json
import re
import shutil

import pytest
from markdown_it import MarkdownIt

import gpugauge as gg
from gpugauge.api.diff import diff
from tests.analysis.captures import add_source, kernel
from tests.analysis.diff.runs import measured, saved

NAMES = [
    "a|b\\|c",
    "[bold red]x[/] \x1b[2J\nline",
    "<img src=x onerror=f()> &amp; </script>",
    "*a* __b__ `c` ~~d~~ ![e](f) https://example.com",
    "1. one",
    "- item",
    "# head",
]


@pytest.fixture
def old(tmp_path):
    return saved(tmp_path / "old.gauge", measured(100, params={"n": 4}), measured(10, "add"))


@pytest.fixture
def new(tmp_path):
    return saved(tmp_path / "new.gauge", measured(110, params={"n": 4}, driver="590"), measured(10, "add"))


def test_the_status_is_the_gates(cli, old, new):
    assert cli("diff", old, new).status == 0
    assert [cli("diff", old, new, "--fail-above", limit).status for limit in ("5", "5%", "15")] == [1, 1, 0]
    assert cli("diff", new, old, "--fail-above", 5).status == 0


def test_the_terminal_gives_the_change_its_interval_and_the_conditions(cli, old, new):
    out = cli("diff", old, new, "--fail-above", 5).out
    assert re.search(
        r"gemm \[n=4\] +100.0 µs +110.0 µs +\+10.0% \(\+9.2% to \+10.8%\) +\+10.00 µs +slower", out
    )
    assert "driver differs: 580 before, 590 now" in out
    assert "The gate at 5% failed" in out


def test_python_and_the_command_give_the_same(cli, old, new):
    found = diff(gg.open(old), str(new), fail_above=5)
    failed = cli("diff", old, new, "--fail-above", 5, "--json")
    assert (failed.status, json.loads(failed.out)) == (1, found.to_dict())
    assert f"{found}\n" == cli("diff", old, new, "--fail-above", 5).out
    assert f"{found.markdown()}\n" == cli("diff", old, new, "--fail-above", 5, "--markdown").out


def test_a_zipped_baseline_under_an_odd_path(cli, old, new, tmp_path):
    zipped = shutil.make_archive(str(tmp_path / "it's *"), "zip", tmp_path, old.name)
    assert cli("diff", zipped, new, "--json").json()["changes"] == diff(old, new).to_dict()["changes"]


def test_a_baseline_that_shares_nothing_fails_with_that_reason(cli, old, tmp_path):
    for other in (
        saved(tmp_path / "m", measured(1, "blur")),
        add_source(tmp_path / "t", work=[kernel(0, 1)]),
    ):
        done = cli("diff", old, other, "--fail-above", 5, "--allow-vanished")
        assert (done.status, "shares nothing" in done.out) == (1, True)
        assert "share nothing" in cli("diff", old, other).out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *((["--fail-above", limit], "a percentage") for limit in ("nan", "inf", "-1", "", "five", "2,5")),
        (["--json", "--markdown"], "Choose one"),
    ],
)
def test_bad_options(cli, old, new, options, message):
    done = cli("diff", old, new, *options)
    assert (done.status, done.out, message in done.err) == (2, "", True)


def test_a_missing_or_empty_side_is_bad_input(cli, old, tmp_path):
    for path in (tmp_path / "none.gauge", add_source(tmp_path / "empty.gauge")):
        done = cli("diff", path, old, "--fail-above", 5)
        assert (done.status, path.name in done.err) == (2, True)


@pytest.fixture
def oddly_named(tmp_path):
    return [
        saved(
            tmp_path / f"<b>{us}",
            *(measured(us, name, gpu=NAMES[2], driver=NAMES[1] + str(us)) for name in NAMES),
        )
        for us in (1, 2)
    ]


def test_names_stay_text_on_the_terminal(cli, oddly_named):
    out = cli("diff", *oddly_named, "--fail-above", 5).out
    assert "\x1b" not in out
    assert "\n[bold red]x[/] \\x1b[2J\\nline " in out


def test_names_stay_text_in_markdown(cli, oddly_named):
    out = cli("diff", *oddly_named, "--fail-above", 5, "--markdown").out
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(out)
    inline = [block.children for block in blocks if block.type == "inline"]
    assert {token.type for tokens in inline for token in tokens} == {"text", "strong_open", "strong_close"}
    texts = ["".join(token.content for token in tokens) for tokens in inline]
    for name in NAMES:
        shown = name.replace("\x1b", "\\x1b").replace("\n", "\\n")
        assert texts[texts.index(shown) + 5] == "slower"
        assert any(text.startswith(f"{shown} is slower") for text in texts)
