"""A program written for an earlier release keeps working, and what it stored keeps loading.

A pinned name or parameter is never changed or removed, and neither is a stored sample.
"""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastgat
from tests.release import api

PINNED = json.loads(api.PINNED.read_text(encoding="utf-8"))
STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize("suffix", api.MODULES)
def test_names_and_signatures_are_the_pinned_ones(suffix, need_library_of):
    need_library_of(suffix)
    assert api.describe(suffix) == PINNED[f"fastgat{suffix}"]


@pytest.mark.parametrize("section", api.OTHER_SECTIONS)
def test_records_commands_and_variables_are_the_pinned_ones(section):
    assert api.OTHER_SECTIONS[section]() == PINNED[section]


def test_the_import_loads_no_compiler_and_no_optional_package():
    code = "import sys, fastgat; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "fastgat.nn" in loaded
    assert not {"torch._dynamo", "torch_geometric", "dgl", "pandas", "scipy"} & set(loaded)


def test_stored_graphs_load():
    sparse, dense = pickle.loads((STORED / "graphs-1.pickle").read_bytes())
    assert sparse.edge_index.tolist() == [[1, 2, 3, 0, 1, 2], [0, 0, 2, 0, 1, 2]]
    assert sparse.edge_ids.tolist() == [1, 2, 3, -1, -1, -1]
    assert (sparse.num_src, sparse.num_dst, sparse.is_dense) == (4, 3, False)
    assert dense.edge_index.tolist() == [[1, 2, 3], [0, 2, 3]]
    assert (dense.num_src, dense.batch_shape, dense.is_dense) == (2, (2,), True)


MODELS = {
    "gat": lambda: fastgat.nn.GAT(3, 2, 2, heads=2),
    "gatv2": lambda: fastgat.nn.GAT(3, 2, 2, heads=2, v2=True),
    "residual": lambda: fastgat.nn.GraphAttention(3, 2, 2, residual=True, edge_dim=2),
    **{
        name: lambda name=name: fastgat.nn.MPNN(3, 2, 2, aggregator=name)
        for name in ("mean", "max", "attention", "attention_v2")
    },
}


@pytest.mark.parametrize("name", MODELS)
def test_stored_weights_give_the_stored_outputs(name):
    stored = torch.load(STORED / "models-1.pt", weights_only=True)
    model = MODELS[name]().eval()
    model.load_state_dict(stored[name]["weights"])
    torch.testing.assert_close(model(stored["x"], stored["graph"]), stored[name]["output"])
