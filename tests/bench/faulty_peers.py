"""Peers that go wrong at chosen widths, in a module that their processes can import."""

import os
import signal
import threading
from pathlib import Path

from fastgat.bench.contenders.fused import Fused


class Faulty(Fused):
    role = "peer"

    def __init__(self, name, faults, folder):
        self.name, self.faults, self.folder = name, faults, folder

    def operator(self, case, edge_index):
        attend, fault = super().operator(case, edge_index), self.faults.get(case.dim)
        if fault == "crash":
            signal.raise_signal(signal.SIGKILL)
        if fault == "hang":
            Path(self.folder, "pid").write_text(str(os.getpid()))
            Path(self.folder, "hanging").touch()
            threading.Event().wait()
        return (lambda *tensors: 1.01 * attend(*tensors)) if fault == "wrong" else attend
