"""The Markdown table."""

import math
import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Optional


@dataclass
class Target:
    """A bound on RCP's figure over the other's (`x`), less the other's (`+`), or alone."""

    kind: str
    bound: float
    is_upper: bool

    def is_met(self, value):
        return value <= self.bound if self.is_upper else value >= self.bound


def at_least(bound):
    return Target("alone", bound, is_upper=False)


def at_most(bound):
    return Target("alone", bound, is_upper=True)


def times(bound):
    """RCP is at least so many times as good as the other: as fast, or that fraction of the time."""
    return Target("times", bound, is_upper=False)


def takes_at_most(bound):
    """RCP's figure, a time or a cost, is at most so many times the other's."""
    return Target("cost", bound, is_upper=True)


def within(bound):
    """RCP's figure exceeds the other's by at most so much."""
    return Target("excess", bound, is_upper=True)


@dataclass
class Line:
    """One figure of RCP's, perhaps beside `other`, which is a name and a figure."""

    work: str
    unit: str
    rcp: Optional[float]
    other: Optional[tuple] = None
    target: Optional[Target] = None

    @property
    def is_measured(self):
        return self.rcp is not None and (self.other is None or self.other[1] is not None)

    def markdown(self, row):
        if self.other and self.other[1] == math.inf:
            failed = f"{self.other[0]}: did not deliver"
            return _cells(row, self.work, self._amount(self.rcp), failed, "", "", "")
        beside = f"{self.other[0]}: {self._amount(self.other[1])}" if self.other else ""
        kind = self.target.kind if self.target else "times" if self.other else "alone"
        value, show = self._comparison(kind)
        target = verdict = ""
        if self.target:
            target = (
                f"{'at most' if self.target.is_upper else 'at least'} {show(self.target.bound)}"
            )
            verdict = "met" if self.target.is_met(value) else "**missed**"
        ratio = "" if kind == "alone" else show(value)
        return _cells(row, self.work, self._amount(self.rcp), beside, ratio, target, verdict)

    def _comparison(self, kind):
        """The value that a target bounds, and how to write it."""
        if kind == "alone":
            return self.rcp, self._amount
        if kind == "excess":
            return self.rcp - self.other[1], lambda value: f"{value:+.2f} {self.unit}"
        if kind == "cost":
            return _over(self.rcp, self.other[1]), lambda value: f"{_digits(value)}x as much"
        is_rate = self.unit.endswith("/s")
        speed = _over(self.rcp, self.other[1]) if is_rate else _over(self.other[1], self.rcp)
        return speed, lambda value: f"{_digits(value)}x"

    def _amount(self, value):
        return f"{_digits(value)} {self.unit}".strip()


def _over(a, b):
    return a / b if b else math.inf


def _digits(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _cells(*cells):
    return f"| {' | '.join(cells)} |"


def heading(session):
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    titles = ["Row", "Work", "RCP", "Beside", "Ratio", "Target", "Result"]
    return (
        f"Virtual links on {cores}, Linux {platform.release()}. "
        f"Medians of {session.repeats} repeats of {session.time:g} s. "
        "Above 1x, RCP is the faster.\n\n"
        f"{_cells(*titles)}\n{_cells(*['---'] * len(titles))}"
    )


def failure(row):
    return _cells(row, "could not be measured", "", "", "", "", "**failed**")
