"""The table behind metrics.csv: a row for each replica at each report."""

import csv
import io
import math
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

COUNTS = ("update", "replica", "episodes", "transitions", "features")


class Metrics:
    """Checkpoints hold the whole table, so the file can always be written again from one."""

    def __init__(self, columns: Sequence[str]) -> None:
        self.columns = list(columns)
        self.reports: list[Float[Tensor, "replica column"]] = []

    def add(self, values: dict[str, Tensor]) -> None:
        """Append a report. Columns that are missing from `values` stay empty."""
        empty = torch.full_like(values["replica"], math.nan, dtype=torch.float64)
        columns = [values.get(name, empty).double().cpu() for name in self.columns]
        self.reports.append(torch.stack(columns, 1))

    def last(self) -> dict[str, Float[Tensor, "replica"]]:
        return dict(zip(self.columns, self.reports[-1].T, strict=True))

    def column(self, name: str) -> Float[Tensor, "report replica"]:
        return torch.stack([report[:, self.columns.index(name)] for report in self.reports])

    def csv(self, first_report: int | None = None) -> str:
        """The whole file, or only the rows from a report on."""
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        if first_report is None:
            writer.writerow(self.columns)
        for report in self.reports[first_report:]:
            writer.writerows(map(cell, self.columns, row) for row in report.tolist())
        return text.getvalue()

    def state(self) -> dict[str, Any]:
        return {"columns": self.columns, "reports": self.reports}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Metrics":
        metrics = cls(state["columns"])
        metrics.reports = [report.cpu() for report in state["reports"]]
        return metrics


def cell(column: str, value: float) -> float | None:
    """A value as CSV and JSON show it."""
    if math.isnan(value):
        return None
    return int(value) if column in COUNTS else value
