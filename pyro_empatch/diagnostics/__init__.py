"""Checking a fit: ArviZ export, a collapse report, comparison, and plots."""

from ._arviz import to_arviz
from ._compare import compare
from ._decisions import risk_coverage, unfamiliar_auroc
from ._plots import (
    plot_bands,
    plot_coverage,
    plot_marginals,
    plot_reliability,
    plot_risk_coverage,
    plot_severity,
    plot_uncertainty,
)
from ._report import Report, diagnose
from ._verdict import resample

__all__ = [
    "Report",
    "compare",
    "diagnose",
    "plot_bands",
    "plot_coverage",
    "plot_marginals",
    "plot_reliability",
    "plot_risk_coverage",
    "plot_severity",
    "plot_uncertainty",
    "resample",
    "risk_coverage",
    "to_arviz",
    "unfamiliar_auroc",
]
