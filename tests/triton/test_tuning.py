"""FASTGAT_TRITON_TILES."""

import pytest

from fastgat.backends.triton import tuning


def test_a_setting_changes_only_what_it_names():
    assert tuning.parse("") == tuning.Tiles()
    assert tuning.parse(" max_rows = 4, registers=80,") == tuning.Tiles(max_rows=4, registers=80)


def test_every_option_can_be_given_its_default():
    setting = ",".join(f"{name}={value}" for name, value in tuning.Tiles()._asdict().items())
    assert tuning.parse(setting) == tuning.Tiles()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("rows=4", "has no option 'rows': choose from warp_row"),
        ("max_rows", "max_rows must be a power of two from 1 to 32, but is ''"),
        ("max_rows=3", "max_rows must be a power of two"),
        ("max_rows=-4", "but is '-4'"),
        ("dense_depth=8", "from 16 to 64"),
        ("registers=256", "registers must be an integer from 32 to 255"),
        ("max_rows=2,max_rows=4", "gives max_rows twice"),
    ],
)
def test_a_bad_setting_is_named(setting, message):
    with pytest.raises(ValueError, match=f"FASTGAT_TRITON_TILES.*{message}"):
        tuning.parse(setting)


def test_the_environment_is_read_once(monkeypatch, request):
    tuning.chosen.cache_clear()
    request.addfinalizer(tuning.chosen.cache_clear)
    for setting in ("max_edges=2", "max_edges=4"):
        monkeypatch.setenv("FASTGAT_TRITON_TILES", setting)
        assert tuning.chosen().max_edges == 2
