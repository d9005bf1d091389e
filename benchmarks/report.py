"""The size of `gpugauge report`'s page, and how soon Chromium has its timeline ready."""

import sys
import tempfile
from pathlib import Path

from benchmarks.harness import gpugauge, print_table, run
from tests.reports.browser import chromium, visit

SIZES = (10_000, 1_000_000, 10_000_000)


# The script's time for each picture while the timeline moves, with half of it in view.
PAN = """async () => {
    byId("zoom-in").click();
    const [paint, times] = [Timeline.prototype.paint, []];
    Timeline.prototype.paint = function () {
        const began = performance.now();
        paint.call(this);
        times.push(performance.now() - began);
    };
    byId("plot").firstElementChild.focus();
    for (const key of "adadadadadadadadadada") {
        document.activeElement.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
        await new Promise(requestAnimationFrame);
    }
    return times.sort((a, b) => a - b)[times.length >> 1];
}"""


def use(browser, path):
    """Seconds from opening to a drawn timeline, milliseconds for a picture, and which tables are merged."""
    seen = visit(browser, path)
    ready = seen.page.evaluate("performance.getEntriesByName('ready')[0].startTime") / 1000
    pan_ms = seen.page.evaluate(PAN)
    merged = seen.page.evaluate(
        "loadTracks().then(({ tables }) => tables.filter((t) => t.merged).map((t) => t.name))"
    )
    assert seen.problems == []
    seen.page.close()
    return ready, pan_ms, ", ".join(merged) or "nothing"


def main():
    table = []
    with tempfile.TemporaryDirectory() as name, chromium() as browser:
        for rows in map(int, sys.argv[1:] or SIZES):
            capture, page = Path(name) / f"{rows}.gauge", Path(name) / "report.html"
            run(sys.executable, "-m", "benchmarks.report_inputs", capture, rows, "host")
            windows = {"all": ()} | (
                {"100 s to 110 s": ("--from", "100s", "--to", "110s")} if rows > 6e6 else {}
            )
            for window, options in windows.items():
                done = gpugauge("report", capture, "-o", page, "--force", *options)
                ready, pan_ms, merged = min(use(browser, page) for _ in range(3))
                made = (
                    f"{done.seconds:.2f}",
                    f"{done.cpu_seconds:.2f}",
                    f"{done.peak_mb:.0f}",
                    f"{page.stat().st_size / 1e6:.1f}",
                )
                used = merged, f"{ready:.2f}", f"{pan_ms:.1f}"
                table.append([f"{rows:,}", window, *made, *used])
    made = ["Seconds to write", "CPU seconds", "Peak MB", "Page MB"]
    print_table(["Work rows", "Window", *made, "Merged", "Seconds to ready", "Pan, ms a picture"], table)


if __name__ == "__main__":
    main()
