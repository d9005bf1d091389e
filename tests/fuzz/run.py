"""Fuzzes one parser: `pip install atheris`, then `python -m tests.fuzz.run TARGET FOLDER [CPU_SECONDS]`.

Anything but rows or a GaugeError is a finding. One input for each kind is kept in FOLDER/findings, and the
run goes on. Atheris itself leaks several megabytes a second, so fuzz for longer by running this again: it
continues from the corpus in FOLDER.
"""

import contextlib
import os
import pkgutil
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
import zlib
from functools import partial
from importlib import import_module
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["gpugauge"]):
    import gpugauge as gg
    from gpugauge import importers

    # Parsers are loaded on first use, which would be too late to be instrumented.
    parsers = [found.name for found in pkgutil.walk_packages(importers.__path__, "gpugauge.importers.")]
    for module in (*parsers, "gpugauge.importing.filling", "gpugauge.capture.measurements"):
        import_module(module)

from gpugauge.importers import formats
from gpugauge.importers.plumbing.files import FoundFile
from gpugauge.model.source import Source
from gpugauge.model.tables import SCHEMAS, conform
from tests.fuzz import seeds

# In CPU seconds, so that a busy machine does not look like a hang.
HANG_SECONDS = 10
MOST_MEMORY_MB = 2000
# A summary costs many times what parsing does, so only one input in this many gets one.
SUMMARY_EVERY = 16


def trace(format, data, folder):
    pieces = data.split(seeds.NEXT_FILE, len(seeds.RUN_FILES) - 1)
    for name, piece in zip(seeds.RUN_FILES, pieces, strict=False):
        (folder / name).write_bytes(piece)
    file = FoundFile(folder / seeds.RUN_FILES[0], "trace")
    if not formats.FORMATS[format].recognises(file.head):
        return
    for found in formats.importer(format).read(file, Source(complete=True)):
        if not isinstance(found, Source):
            conform(found.rows, SCHEMAS[found.table]).validate(full=True)
    if zlib.crc32(data) % SUMMARY_EVERY == 0:
        use(file.path)


def archive(data, folder):
    (folder / "archive").write_bytes(data)
    gg.open(folder / "archive", jobs=1).close()


def export(data, folder):
    (folder / "export.json").write_bytes(data)
    if formats.is_export(data):
        use(folder / "export.json")


def capture(data, folder):
    shutil.copytree(seeds.CAPTURE, folder, dirs_exist_ok=True)
    (folder / seeds.CAPTURE_FILES[sum(data[:1]) % len(seeds.CAPTURE_FILES)]).write_bytes(data[1:])
    use(folder)


def use(path):
    with gg.open(path, jobs=1) as opened:
        repr(opened)
        for name in ("sources", *SCHEMAS):
            opened.table(name).validate(full=True)
        repr(opened.summary())


TARGETS = {name: partial(trace, name) for name in formats.FORMATS} | {
    target.__name__: target for target in (archive, export, capture)
}


def attempt(target, data, findings):
    signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
    try:
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(gg.GaugeError):
            target(data, Path(folder))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        last = next((frame for frame in reversed(frames) if "gpugauge" in frame.filename), frames[-1])
        kept = findings / f"{type(error).__name__}-{Path(last.filename).stem}-{last.name}"
        if not kept.exists():
            kept.write_bytes(data)
            kept.with_suffix(".txt").write_text(traceback.format_exc())
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def hung(*_):
    raise RuntimeError(f"One input took over {HANG_SECONDS} s.")


def main(name, folder, cpu_seconds=120):
    corpus, findings = Path(folder, name), Path(folder, "findings", name)
    for made in (corpus, findings):
        made.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(getattr(seeds, name)()):
        (corpus / f"seed-{number}").write_bytes(seed)
    warnings.simplefilter("error", RuntimeWarning)  # numpy's overflows
    signal.signal(signal.SIGPROF, hung)
    start, executions = time.process_time(), 0

    def test_one(data):
        nonlocal executions
        attempt(TARGETS[name], data, findings)
        executions += 1
        if (spent := time.process_time() - start) > float(cpu_seconds):
            peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
            print(
                f"{name}: {executions} executions in {spent:.0f} CPU seconds, peak {peak_mb} MB", flush=True
            )
            os._exit(any(findings.iterdir()))  # libFuzzer takes SystemExit for a crash

    options = [f"-rss_limit_mb={MOST_MEMORY_MB}", "-timeout=300", f"-artifact_prefix={findings}/"]
    # Seeds that differ only in what a native library reads look alike, and would be dropped.
    atheris.Setup([sys.argv[0], str(corpus), "-keep_seed=1", *options], test_one)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
