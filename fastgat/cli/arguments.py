"""Argument types whose errors say what was expected."""

import argparse
import csv
import math
from collections.abc import Callable
from typing import TypeVar

import torch

from fastgat.backends import default_backend

_Number = TypeVar("_Number", int, float)


def _number(
    convert: Callable[[str], _Number], allowed: Callable[[_Number], bool], expected: str
) -> Callable[[str], _Number]:
    def parse(text: str) -> _Number:
        try:
            if allowed(value := convert(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")

    return parse


positive_int = _number(int, lambda value: 1 <= value < 2**31, "a whole number from 1 to 2147483647")
seed = _number(int, lambda value: 0 <= value < 2**32, "a whole number from 0 to 4294967295")
positive_float = _number(float, lambda value: 0 < value < math.inf, "a number above 0")
non_negative_float = _number(float, lambda value: 0 <= value < math.inf, "a number of at least 0")
dropout_rate = _number(float, lambda value: 0 <= value < 1, "a rate of at least 0 and below 1")


def density(text: str) -> float | None:
    """A share of the pairs, or None for no mask at all."""
    return None if text == "all" else _number(float, lambda value: 0 <= value <= 1, "0 to 1, or all")(text)


def names(text: str) -> list[str]:
    """Columns' names, separated by commas and quoted as in CSV."""
    return [name.strip() for name in next(csv.reader([text.replace("\n", " ")], skipinitialspace=True))]


def columns(text: str) -> list[str | int]:
    """Columns of an edge list, among which a number is a position."""
    return [int(name) if name.isdecimal() else name for name in names(text)]


def available_devices() -> list[torch.device]:
    """The CPU, then each GPU that PyTorch sees."""
    return [torch.device("cpu"), *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]


def backend_for(device: torch.device) -> str:
    """The backend that will run. To name one that cannot, in FASTGAT_BACKEND, is a mistake in usage."""
    try:
        return default_backend(device)
    except RuntimeError as error:
        raise ValueError(str(error)) from None


def device(text: str) -> torch.device:
    """A device that this machine has."""
    names = [str(device) for device in available_devices()]
    if (name := "cuda:0" if text == "cuda" else text) not in names:
        raise argparse.ArgumentTypeError(f"no device {text!r} here; PyTorch sees {', '.join(names)}")
    return torch.device(name)
