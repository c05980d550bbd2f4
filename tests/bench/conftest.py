import numpy as np
import pytest


@pytest.fixture(scope="session")
def graph_file(tmp_path_factory):
    """41 nodes with features and labels, one of them isolated; directed, unsorted edges with some loops."""
    rng = np.random.default_rng(0)
    edges = rng.permutation(np.argwhere(rng.random((40, 40)) < 0.12))
    path = tmp_path_factory.mktemp("graphs") / "tiny.npz"
    x, y = rng.random((41, 13), dtype=np.float32), rng.integers(3, size=41)
    np.savez(path, edge_index=edges.T.astype(np.int32), num_nodes=41, x=x, y=y)
    return str(path)


@pytest.fixture(scope="session")
def collection_file(tmp_path_factory):
    """50 paths of 2 to 6 nodes."""
    batch = np.repeat(np.arange(50), 2 + np.arange(50) % 5)
    src = np.flatnonzero(batch[1:] == batch[:-1])
    path = tmp_path_factory.mktemp("graphs") / "paths.npz"
    np.savez(path, edge_index=np.stack([src, src + 1]), batch=batch)
    return str(path)
