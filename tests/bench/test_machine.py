import pytest

from fastgat.bench import machine, report


@pytest.mark.parametrize(
    ("later", "share", "is_marked"),
    [
        ("160 0 20 110 0 0 0 25 40 0", 0.2, True),
        ("199 0 10 100 0 0 0 6 0 0", 0.01, False),
        ("100 0 10 100 0 0 0 5 0 0", None, False),
    ],
)
def test_stolen_time_is_a_share_of_the_time_that_passed(tmp_path, monkeypatch, later, share, is_marked):
    times = tmp_path / "stat"
    monkeypatch.setattr(machine, "_CPU_TIMES", times)
    times.write_text("cpu  100 0 10 100 0 0 0 5 0 0\ncpu0 1 2 3\n")
    stolen = machine.watch_stolen_time()
    times.write_text(f"cpu  {later}\ncpu0 1 2 3\n")
    assert stolen() == share
    assert bool(report.disturbances(share)) == is_marked


def test_stolen_time_is_unknown_outside_linux(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CPU_TIMES", tmp_path / "none")
    assert machine.watch_stolen_time()() is None
