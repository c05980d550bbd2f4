"""Predict a property of molecules with PyG's TransformerConv and attention pooling, stock and accelerated.

The file holds a collection of graphs, such as BACE of MoleculeNet (Wu et al. 2018) with the features of the
Open Graph Benchmark: whole numbers in `x` and `edge_attr`, each atom's molecule in `batch`, and a 0 or 1 `y`.
A fixed random 80% of the molecules is for training, and 10% each for validation and testing.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from side_by_side import Task, compare, parse
from torch import Tensor, nn
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import AttentionalAggregation, TransformerConv

HEADS, WIDTH, BATCH = 4, 16, 50


class Model(nn.Module):
    def __init__(self, atom_features: int, bond_features: int) -> None:
        super().__init__()
        width = HEADS * WIDTH
        self.embed = nn.Linear(atom_features, width)
        self.layers = nn.ModuleList(
            TransformerConv(width, WIDTH, HEADS, edge_dim=bond_features) for _ in range(3)
        )
        self.pool = AttentionalAggregation(nn.Linear(width, 1))
        self.predict = nn.Linear(width, 1)

    def forward(self, batch: Batch) -> Tensor:
        x = self.embed(batch.x)
        for layer in self.layers:
            x = layer(x, batch.edge_index, batch.edge_attr).relu()
        return self.predict(self.pool(x, batch.batch, dim_size=batch.num_graphs)).squeeze(1)


def one_hot(columns: Tensor) -> Tensor:
    return torch.cat([F.one_hot(column.unique(return_inverse=True)[1]) for column in columns.t()], 1).float()


def read_molecules(path: str) -> list[Data]:
    with np.load(path) as file:
        x, attr, index, owner, y = (
            torch.from_numpy(file[k]) for k in ("x", "edge_attr", "edge_index", "batch", "y")
        )
    x, attr, index, molecules = one_hot(x), one_hot(attr), index.long(), []
    bond_owner = owner[index[0]]
    for number, label in enumerate(y.float()):
        atoms, bonds = (owner == number).nonzero().squeeze(1), bond_owner == number
        own = torch.searchsorted(atoms, index[:, bonds])
        molecules.append(Data(x[atoms], own, attr[bonds], y=label.view(1)))
    return molecules


def area_under_roc(scores: Tensor, labels: Tensor) -> float:
    return (scores[labels == 1, None] > scores[labels == 0]).float().mean().item()


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse(__doc__, "molbace.npz", 20, argv)
    molecules = read_molecules(arguments.file)
    order = torch.randperm(len(molecules), generator=torch.Generator().manual_seed(0)).tolist()
    tenth, molecules = len(order) // 10, [molecules[i] for i in order]
    val, test = (Batch.from_data_list(molecules[first : first + tenth]) for first in (0, tenth))
    loader = DataLoader(molecules[2 * tenth :], BATCH, shuffle=True)
    task = Task(
        make_model=lambda: Model(val.x.shape[1], val.edge_attr.shape[1]),
        batches=lambda: loader,
        loss=lambda model, batch: F.binary_cross_entropy_with_logits(model(batch), batch.y),
        scores=lambda model: (area_under_roc(model(val), val.y), area_under_roc(model(test), test.y)),
        learning_rate=0.002,
    )
    compare(task, "ROC AUC", arguments.epochs, arguments.seeds)


if __name__ == "__main__":
    main()
