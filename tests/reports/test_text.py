import json

import pytest

from gpugauge.model.source import Process, Source
from tests.analysis.captures import add_source, kernel

CONTROLS = "\x1b\x7f\x85\x9b\u061c\u200e\u200f\u2028\u202a\u202e\u2066\u2069"
NAME = f"é{CONTROLS}😀"


@pytest.mark.parametrize(
    "command", [["summary"], ["info"], ["diff", "{}"], ["sql", "select name, [name] as names from work"]]
)
def test_json_holds_no_raw_control_character_and_still_gives_the_name(cli, tmp_path, command):
    root = add_source(
        tmp_path / "a.gauge", Source(processes=[Process(1, NAME)]), work=[kernel(0, 5, name=NAME)]
    )
    printed = cli(command[0], root, *(word.format(root) for word in command[1:]), "--json").out
    assert not set(CONTROLS) & set(printed)
    assert json.dumps(NAME) in json.dumps(json.loads(printed))
