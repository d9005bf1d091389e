import pytest

from gpugauge.model.locations import Location, checksum, line_text, stored_name


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/home/ada/job/models/net.py", ("models/net.py", True)),
        (
            "/home/ada/job/.venv/lib/python3.12/site-packages/torch/nn/linear.py",
            ("torch/nn/linear.py", False),
        ),
        ("/usr/lib/python3.12/threading.py", ("threading.py", False)),
        ("C:\\Users\\ada\\env\\Lib\\site-packages\\torch\\optim\\sgd.py", ("torch/optim/sgd.py", False)),
        ("/home/ada/elsewhere/util.py", ("util.py", True)),
        ("/tmp/torchinductor_ada/7x/c7xq.py", ("c7xq.py", False)),
        (f"/home/ada/job/cache/7x/c{'q' * 51}.py", (f"c{'q' * 51}.py", False)),
        ("<frozen runpy>", ("<frozen runpy>", False)),
        ("<string>", ("<string>", True)),
    ],
)
def test_a_stored_name_holds_no_home_folder(path, expected):
    assert stored_name(path, "/home/ada/job") == expected


def test_a_line_is_shown_only_from_the_unchanged_file(tmp_path):
    for name, text in (("same", "a = 1\n    b = 2\n"), ("edited", "a = 1\n    b = 3\n")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "train.py").write_text(text)
    stored, where = checksum(tmp_path / "same" / "train.py"), Location("train.py", 2)
    assert line_text(where, stored, [tmp_path / "edited", tmp_path / "same"]) == "b = 2"
    assert line_text(where, stored, [tmp_path / "edited", tmp_path / "absent"]) is None
