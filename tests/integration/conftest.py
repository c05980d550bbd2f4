import pytest
import torch
import torch._inductor.config

from tests.probes import forbid_the_reference


@pytest.fixture
def fresh_compiler():
    """A compiler that remembers nothing, and for which a second compilation is an error."""
    torch.compiler.reset()
    # Inductor would otherwise try out each instruction set, and compile its vector headers.
    # Its pool of compiling processes would import torch once more.
    scalar = torch._inductor.config.patch({"cpp.vec_isa_ok": False, "compile_threads": 1})
    with torch._dynamo.config.patch(error_on_recompile=True), scalar:
        yield


@pytest.fixture
def fused_only(monkeypatch):
    forbid_the_reference(monkeypatch)
