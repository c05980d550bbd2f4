import os
from pathlib import Path

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data_dir():
    """The folder of public graphs that FASTGAT_DATA names."""
    if not os.environ.get("FASTGAT_DATA"):
        pytest.skip("FASTGAT_DATA is not set")
    return Path(os.environ["FASTGAT_DATA"])
