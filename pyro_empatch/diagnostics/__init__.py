"""Checking a fit: ArviZ export, a collapse report, comparison, and plots."""

from ..sampling.evidence import Evidence, log_evidence
from .comparison import compare, risk_coverage, unfamiliar_auroc
from .cross_validation import loo
from .exporting import to_arviz
from .plots import (
    plot_bands,
    plot_coverage,
    plot_errors,
    plot_marginals,
    plot_reliability,
    plot_risk_coverage,
    plot_severity,
    plot_uncertainty,
)
from .report import Report, diagnose
from .verdict import resample

__all__ = [
    "Evidence",
    "Report",
    "compare",
    "diagnose",
    "log_evidence",
    "loo",
    "plot_bands",
    "plot_coverage",
    "plot_errors",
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
