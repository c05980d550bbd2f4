"""`make gpu-check`. The driver imports neither torch nor fastgat: all that can hang or crash is a child."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class Failed(Exception):
    """A stage did not show what it is there to show."""


class Skipped(Exception):
    """A stage cannot run on this machine, through no fault of fastgat's."""
