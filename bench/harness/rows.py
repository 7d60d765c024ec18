"""The rows. Each file of `bench/rows` is a set of them."""

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Callable

_rows = []


@dataclass
class Row:
    name: str
    set: str
    summary: str
    measure: Callable


def row(function):
    """Makes a row of a function that takes a `Session` and yields `Line`s."""
    name, file = function.__name__.replace("_", "-"), function.__module__.rpartition(".")[2]
    _rows.append(Row(name, file, function.__doc__.splitlines()[0], function))
    return function


def select(names):
    """The rows and sets of rows with these names, or all. Raises `KeyError` for an unknown one."""
    for file in sorted(Path(__file__).parents[1].glob("rows/*.py"), reverse=True):
        importlib.import_module(f"rows.{file.stem}")
    chosen = []
    for name in names:
        matches = [row for row in _rows if name in (row.name, row.set)]
        if not matches:
            raise KeyError(name)
        chosen += matches
    return chosen or _rows
