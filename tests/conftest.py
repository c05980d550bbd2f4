import gc
import inspect
import os
from pathlib import Path

import pytest
import torch

from fastgat.backends.triton.support import is_interpreted
from tests import without_torchscript  # noqa: F401
from tests.untested import Untested

if is_interpreted():
    from tests.triton.interpreter import speed_up

    speed_up()


def pytest_configure(config):
    config.pluginmanager.register(Untested())


def pytest_itemcollected(item):
    """A marker with `where=` stays only on the cases whose parameters that function accepts."""

    def applies(where):
        return where(*[item.callspec.params[name] for name in inspect.signature(where).parameters])

    markers = item.own_markers
    markers[:] = [
        marker for marker in markers if "where" not in marker.kwargs or applies(marker.kwargs["where"])
    ]


def pytest_collection_finish():
    """Spare the collector its walks over torch's modules and the collected tests."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data_dir():
    """The folder of public graphs that FASTGAT_DATA names."""
    if not os.environ.get("FASTGAT_DATA"):
        pytest.skip("FASTGAT_DATA is not set")
    return Path(os.environ["FASTGAT_DATA"])


@pytest.fixture(scope="session")
def dgl():
    """The `dgl` module. Once this has run, a plain `import dgl` works under any version of torch."""
    from fastgat.bench.contenders.base import Skipped
    from fastgat.bench.contenders.dgl import import_dgl

    try:
        return import_dgl()
    except Skipped as reason:
        pytest.skip(str(reason))


@pytest.fixture
def need_library_of(request):
    """Given a module's name, skips the test if the module holds drop-ins for a library that is missing."""

    def need(module):
        if module.endswith("dgl"):
            request.getfixturevalue("dgl")
        if module.endswith("pyg"):
            pytest.importorskip("torch_geometric")

    return need


@pytest.fixture
def drop_ins_fused_when_small(monkeypatch):
    """The drop-ins, and no other layers, take the CPU for a GPU, on which no call is too small."""
    monkeypatch.setattr("fastgat.compat.sizes.LAUNCH_BOUND", {"cpu"})
    monkeypatch.setattr("fastgat.swap.gain.is_launch_bound", lambda tensor: False)
