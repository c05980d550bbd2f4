"""Everything that can compete in a workload, by name."""

from collections.abc import Iterable

from fastgat.bench.contenders.base import Contender
from fastgat.bench.contenders.cudnn import CuDNN
from fastgat.bench.contenders.dense import Dense
from fastgat.bench.contenders.dgl import DGL
from fastgat.bench.contenders.flex import Flex
from fastgat.bench.contenders.floor import Floor
from fastgat.bench.contenders.fused import Fused, FusedWithoutDropout
from fastgat.bench.contenders.plain import Plain
from fastgat.bench.contenders.pyg import PyG

CONTENDERS: dict[str, Contender] = {
    contender.name: contender
    for contender in (
        Fused(),
        FusedWithoutDropout(),
        Floor(),
        Dense(pairwise=False),
        Dense(pairwise=True),
        PyG(compiled=False),
        PyG(compiled=True),
        DGL(),
        Plain(compiled=False),
        Plain(compiled=True),
        Flex(),
        CuDNN(),
    )
}
OURS = Fused.name
# cuDNN runs only when it is named: few machines have it, and a fault in it ends the process.
PEERS = tuple(name for name, peer in CONTENDERS.items() if peer.role == "peer" and name != CuDNN.name)
PLAIN = tuple(name for name, contender in CONTENDERS.items() if contender.role == "plain")
CHOICES = (*PEERS, CuDNN.name, *PLAIN, FusedWithoutDropout.name, "all", "none")


def select(words: Iterable[str], workload: str) -> list[str]:
    """fastgat's rivals in `workload`: the floor, and what `words` name, as far as they have that workload."""
    groups = {"all": (*PLAIN, *PEERS), "none": ()}
    names = dict.fromkeys(name for word in (Floor.name, *words) for name in groups.get(word, (word,)))
    return [name for name in names if workload in CONTENDERS[name].workloads]
