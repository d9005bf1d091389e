import os
import subprocess
from typing import NamedTuple
from unittest import mock

import pytest

import gpugauge as gg
from gpugauge.capture import layout
from gpugauge.recording.launching import run_program
from gpugauge.recording.settings import Options, Window
from tests.mesa.children import VALIDATION_MESSAGE


class Recorded(NamedTuple):
    status: int
    output: str
    capture: object

    @property
    def source(self):
        (source,) = [source for source in self.capture.sources if source.api]
        return source

    def sql(self, query):
        return [tuple(row.values()) for row in self.capture.sql(query).to_pylist()]

    def counts(self, kind, column="name"):
        return dict(self.sql(f"select {column}, count(*) from work where kind = '{kind}' group by all"))

    def counters(self, name):
        """Each distinct value of a counter, by label or pass. None stands for the whole frame."""
        rows = f"from frame_counters where counter = '{name}'"
        return dict(
            self.sql(f"select coalesce(scope, render_pass), list(distinct value) {rows} group by all")
        )


@pytest.fixture
def record(tmp_path, capfd):
    """Does what `gpugauge run` does, without a new Python. It fails if the validation layer speaks.

    The driver None stands for the machine's own.
    """
    made = []

    def run(driver, command, counters=(), window=Window(), status=0, **variables):  # noqa: B008
        made.append(root := tmp_path / f"{len(made)}.gauge")
        layout.create_or_join(root)
        environment = (driver.environment() if driver else {}) | variables
        capfd.readouterr()
        with mock.patch.dict(os.environ, environment):
            ended = run_program(list(map(str, command)), root, Options(counter_names=counters), window)
        output = "".join(capfd.readouterr())
        assert ended == status, output
        assert not VALIDATION_MESSAGE.search(output), output[:4000]
        return Recorded(ended, output, gg.open(root) if any(root.glob("sources/*")) else None)

    return run


@pytest.fixture(scope="module")
def display():
    """An X server, as the value for DISPLAY."""
    command = ["Xvfb", "-displayfd", "1", "-screen", "0", "128x128x24", "-nolisten", "tcp", "-noreset"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            yield f":{server.stdout.readline().strip()}"
        finally:
            server.terminate()
