"""Draws that went to ArviZ, and perhaps to a netCDF file, as a fit again."""

import json
from collections.abc import Collection, Mapping
from dataclasses import asdict
from os import PathLike

import torch
from pyro import poutine
from torch import Tensor

from .._core.tensors import Data
from .._program.arguments import Model
from .._program.record import FitRecord, Provenance

NOTE = "pyro_empatch"
"""The attribute of the posterior group that holds what ``note_on`` returns."""


def is_export(source: object) -> bool:
    """Whether ``source`` is a file's name, or one of ArviZ's or xarray's objects."""
    return isinstance(source, str | PathLike) or type(source).__module__.startswith(
        ("arviz", "xarray")
    )


def note_on(
    record: FitRecord, names: Mapping[str, str], params: Mapping[str, Tensor], problem: str | None
) -> str:
    """What draws need to be a fit again, as JSON.

    :param names: each latent's variable in the export.
    :param params: the model's ``pyro.param`` values.
    """
    return json.dumps(
        {
            "latents": names,
            "params": {name: [str(t.dtype), t.tolist()] for name, t in params.items()},
            "columns": record.columns.known,
            "rows": asdict(record.rows),
            "temperatures": record.temperatures(),
            "problem": problem,
        }
    )


class ReopenedChains:
    """An export's posterior group, which answers as a finished ``MCMC`` does."""

    def __init__(self, source: Data) -> None:
        if isinstance(source, str | PathLike):
            import xarray

            with xarray.open_datatree(source) as opened:
                source = opened.load()
        group = source.get("posterior", source)
        if not {"chain", "draw"} <= set(getattr(group, "dims", ())):
            raise ValueError(
                "These ArviZ data have no posterior group with the dimensions chain and draw."
            )
        note = json.loads(group.attrs.get(NOTE, "{}"))
        names = note.get("latents") or {name: name for name in group.data_vars}
        _require(names.values(), group.data_vars)
        self._samples = {site: _joined(group[name]) for site, name in names.items()}
        self.num_chains, self.problem = group.sizes["chain"], note.get("problem")
        stats = source["sample_stats"].data_vars if "sample_stats" in source else {}
        self.sample_stats = {k: _joined(stat) for k, stat in stats.items() if stat.ndim == 2}
        self._params = {
            name: torch.tensor(values, dtype=getattr(torch, dtype.removeprefix("torch.")))
            for name, (dtype, values) in note.get("params", {}).items()
        }
        self.fit_record = FitRecord(rows=Provenance(**note.get("rows", {})))
        self.fit_record.columns.known = note.get("columns", [])
        self.fit_record.take_temperatures(note.get("temperatures", {}))

    def get_samples(self) -> dict[str, Tensor]:
        return self._samples

    def with_parameters(self, model: Model) -> Model:
        """The model with its ``pyro.param`` values as they were for these draws."""
        return poutine.substitute(model, self._params) if self._params else model


def _require(wanted: Collection[str], present: Collection[str]) -> None:
    if lacking := [name for name in wanted if name not in present]:
        raise ValueError(
            f"The posterior group lacks the latents {lacking[:4]}, so it cannot stand for the fit. "
            'Export it with every latent, as with sites="all".'
        )


def _joined(variable: Data) -> Tensor:
    """A variable's draws [chains × draws, ...]."""
    return torch.tensor(variable.transpose("chain", "draw", ...).values).flatten(0, 1)
