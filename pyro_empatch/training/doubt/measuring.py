"""``measure_doubt``: widen a fit's bands away from its data, and rank what is familiar."""

import warnings
from collections.abc import Iterable, Iterator

import torch

from ..._core.batches import Arguments, Batch, Batches
from ..._core.processes import randomness_kept
from ..._core.tensors import Data, is_count
from ..._core.widening import can_widen, has_classes
from ..._family.curvature import Sketch
from ..._program.calling import Model
from ..._program.linearised import LinearisedProgram
from ...network.doubt import Doubt, Spread, stamp_of
from ...network.familiarity import Familiarity
from ...prediction.batches import BatchPredictor, batches_for
from ...prediction.fit import Fit, Source
from ...prediction.kinds import resolve
from ...prediction.plan import Plan
from .passes import Read, Sums, rank_reference
from .survey import Budget, Survey, example_of
from .tuning import Tuning

MOST_ROWS, MOST_HELD = 2048, 8192
_RANK, _SCALARS, _MOST_SCALARS = 256, 2**20, 2**22
_AXES_SHARE, _FEWEST_AXES = 0.03, 16
_FEWEST_REFERENCE = 2
_FEWEST_ROWS, _TRAINED_PER_MEASURED = 512, 20
"""After a run, a twentieth of the rows that it went through are read, within limits."""
_SEEN = (
    "This unfamiliarity ranks inputs among rows that the classifier was trained on, and is surer "
    "of, so it raises more false alarms than it says. Give other rows to holdout=."
)


def measure_doubt(
    model: Model,
    guide: Source,
    data: Data,
    holdout: Data = None,
    *,
    batch_size: int | None = None,
    max_rows: int = MOST_ROWS,
) -> None:
    """Give a fit its ``unfamiliarity``, and a regression's mixture bands that widen off the data.

    ``fit`` and ``Recipe`` end with this. Call it after other training, or on a fit from an older
    file. It reads about ``max_rows`` of the training ``data``, and changes no weight.

    :param holdout: rows that were not trained on. They say what is familiar, and how much of the
        error is noise. Without them training rows stand in, and the bands there keep their width.
    """
    if not is_count(max_rows):
        raise ValueError(f"max_rows must be a whole number, at least 1, not {max_rows!r}.")
    fit = resolve(model, guide)
    fit.require_direct("measure_doubt")
    for member in fit.members:
        if member.is_retrofit:
            raise TypeError(
                "retrofit has measured this fit's doubt. For other rows, call it again."
            )
        rows, held = (opened(member, each, batch_size) for each in (data, holdout))
        assert rows is not None
        measure_fit(member, rows, held, max_rows)


def measure_after_training(fit: Fit, rows: Batches, held: Batches | None, epochs: int) -> None:
    """Measure it on a few of the rows. Without it, the run is still worth keeping."""
    wanted = fit.is_mixture or held is not None
    if fit.lifted is None or not wanted or rows.is_one_shot or not fit.program().is_direct:
        return
    count = epochs * fit.lifted.num_data // _TRAINED_PER_MEASURED
    try:
        measure_fit(fit, rows, held, min(max(count, _FEWEST_ROWS), MOST_ROWS))
    except (RuntimeError, ValueError, LookupError, ArithmeticError, MemoryError) as error:
        warnings.warn(
            f"The fit is whole, but its doubt could not be measured ({error}), so its bands do "
            "not widen and it has no unfamiliarity. doubt=False silences this.",
            stacklevel=2,
        )


def opened(fit: Fit, data: Data, batch_size: int | None) -> Batches | None:
    if isinstance(data, Iterator):
        raise ValueError(
            "The rows are read more than once. Pass a DataLoader or a list of batches."
        )
    return None if data is None else batches_for(fit, data, batch_size)


@torch.inference_mode(False)
@torch.no_grad()
def measure_fit(fit: Fit, rows: Batches, held: Batches | None, count: int) -> None:
    """Measure on about ``count`` of the training ``rows``. A failure leaves the fit as it was."""
    model = fit.lifted
    assert model is not None
    before, model.doubt = model.doubt, None
    try:
        with randomness_kept(rows.generator, seed=0):
            before = _measured(fit, rows, held, count)
    finally:
        model.doubt = before


def _measured(fit: Fit, rows: Batches, held: Batches | None, count: int) -> Doubt:
    assert fit.lifted is not None
    draws, first = BatchPredictor(fit, None, Plan(0)), rows.first()
    program = LinearisedProgram(fit.lifted, fit.record, Doubt())
    widens = fit.is_mixture and fit.posterior is None
    if fit.components is not None and fit.posterior is None:  # Else the mean is in the network.
        values = {
            k: v.clone() for k, v in program.apart(next(draws.stream(first.args, {}))).items()
        }
        program = LinearisedProgram(fit.lifted, fit.record, Doubt(values=values))
    survey, doubt = surveyed(program, first), program.doubt
    plans = {
        site: survey.linearisation(site, "auto", portable=True)
        for site, distribution in survey.each.items()
        if widens and can_widen(distribution)
    }
    doubt.heads = {site: plan for site, plan in plans.items() if plan is not None}
    watched = watch(survey)
    weights = sum(each.numel() for each in fit.lifted.net.parameters())
    budget = Budget(
        _RANK,
        _SCALARS,
        _MOST_SCALARS,
        max(int(_AXES_SHARE * weights / max(watched, 1)), _FEWEST_AXES),
    )
    sums = Sums(
        program, {s: survey.curvature(s, p, "auto", budget) for s, p in doubt.heads.items()}
    )
    widest = max((p.width for p in doubt.heads.values() if p.route == "backward"), default=1)
    count = max(count // widest, min(count, 256))
    sums.add(rows.some(count), max((rows.num_rows or fit.lifted.num_data) / count, 1))
    reference = rows.some(count) if held is None else held.some(MOST_HELD)
    finish_doubt(sums, budget, reference, held is None, draws)
    return doubt


def surveyed(program: LinearisedProgram, batch: Batch) -> Survey:
    """A survey of these rows, once the program's doubt knows what its network and inputs are."""
    x = program.place(program.head.inputs(batch.args[0], program.place.precise(batch.args[1])))
    program.doubt.stamp, program.doubt.example = stamp_of(program.model.bind()), example_of(x)
    return Survey(program, x, batch.size)


def watch(survey: Survey) -> int:
    """Choose the layers that tell what is familiar, and return their total width."""
    layers = survey.watched_layers()
    survey.program.doubt.familiarity = Familiarity(layers, {}) if layers else None
    return sum(map(survey.width, layers))


def finish_doubt(
    sums: Sums, budget: Budget, reference: Iterable[Batch], seen: bool, draws: BatchPredictor | None
) -> dict[str, float]:
    """Finish the doubt on ``reference`` rows, and return each head's effective parameters.

    A fit that has ``draws`` of its own is calibrated already, so its noise only makes room.
    """
    program, used = sums.program, sums.finish(budget.axes, seen)
    doubt, heads = program.doubt, program.model.likelihood.heads()
    tunings, classes = {site: Tuning(bool(heads[site].tempers)) for site in doubt.heads}, [False]

    def keep(args: Arguments, read: Read, spreads: dict[str, Spread]) -> None:
        classes[:] = [has_classes(next(iter(read.values()))[0])]
        for site, tuning in tunings.items():
            each = [(1.0, read[site][0])]
            if draws is not None and not seen:
                each = [(sample.weight, d) for sample, d, _ in draws.distributions(args, site)]
            tuning.add(each, read[site][1], spreads[site])

    if rank_reference(program, reference, seen, keep) < _FEWEST_REFERENCE:
        doubt.familiarity = None
    doubt.caveat = _SEEN if seen and any(classes) else None
    for site, tuning in tunings.items():
        plan, head, factor, size = doubt.heads[site], heads[site], 1.0, 1.0
        assert plan.scale is not None
        if not seen:
            factor, size = tuning.best()
            factor /= 1.0 if draws is None else tuning.best(spread=False)[0]
        elif tuning.classes:
            size = tuning.harmless()
        else:
            exact = isinstance(sums.curvatures[site], Sketch) or plan.route != "backward"
            share = min(used[site] / sums.targets[site], 0.9 if exact else 0.25)
            factor, size = tuning.as_before(share, sums.left_out.get(site))
            if draws is None and head.tempers:  # Generalised cross-validation.
                factor *= tuning.best(spread=False)[0] / (1 - share)
        head.temperature = head.temperature * factor
        plan.scale.size.fill_(size * (factor if head.tempers == "scale" else 1.0))
        plan.temperature = head.temperature.flatten().tolist()
    return used
