"""For the tests of the self-check: a process in which nothing has been checked, and wrong kernels."""

import dataclasses

from fastgat.backends import selection, self_check


def start_afresh(monkeypatch, backend):
    """`backend` becomes the preferred one, without being named, and is checked on CPU tensors too."""
    monkeypatch.delenv("FASTGAT_BACKEND", raising=False)
    monkeypatch.setattr(self_check, "DEVICES", {"cpu", "cuda"})
    monkeypatch.setattr(self_check, "chosen", {})
    monkeypatch.setattr(selection, "failures", {})
    monkeypatch.setattr(selection, "preferred", lambda *arguments: backend)


def followed_by(function, spoil):
    def planted(*arguments):
        function(*arguments)
        spoil(*arguments)

    return planted


def plant(monkeypatch, backend, kernel, spoil, families=("GENERAL", "ADDITIVE", "TILES", "DOT_TILES")):
    """`spoil` gets the arguments of each call of that kernel, after it has run."""
    package = selection.backend(backend)
    if kernel in ("gather", "edge_dots"):
        return monkeypatch.setattr(package, kernel, followed_by(getattr(package, kernel), spoil))
    for family in families:
        if kernels := getattr(package, family):
            wrong = {kernel: followed_by(getattr(kernels, kernel), spoil)}
            monkeypatch.setattr(package, family, dataclasses.replace(kernels, **wrong))
