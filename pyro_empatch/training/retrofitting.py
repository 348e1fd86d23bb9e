"""``retrofit``: a posterior around the weights of a network that has been trained."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._core.batches import Batch, Batches, is_stream
from .._core.processes import randomness_kept
from .._core.tensors import Data, check_option
from .._core.widening import can_widen, centre_of, has_classes
from .._family.curvature import Sketch
from .._program.linearised import LinearisedProgram
from ..guide.guide import EnsemblePatchGuide
from ..network.describing import Described
from ..network.doubt import Doubt, Linearisation, stamp_of
from ..network.jacobians import layer_of
from ..network.lifted import LiftedModel
from ..network.lifting import lift
from ..network.likelihoods import Regression
from ..network.selection import Sites
from ..prediction.fit import Fit
from ..prediction.kinds import resolve
from .doubt.measuring import MOST_HELD, MOST_ROWS, finish_doubt, opened, surveyed, watch
from .doubt.passes import Sums, look_at
from .doubt.survey import MOST_BACKWARD, MOST_INPUTS, MOST_OUTPUTS, Budget, Kind, Survey

_BUDGET = Budget(rank=512, scalars=2**22, most_scalars=2**24, axes=256)
_MOST_SKETCHED, _NOISE_ROWS, _REACH = 2**14, 512, 7.0
_LIFT_OPTIONS = ("output", "class_dim", "ignore_index")


@torch.inference_mode(False)
@torch.no_grad()
def retrofit(
    net: nn.Module,
    likelihood: Described,
    data: Data,
    holdout: Data = None,
    *,
    sites: Sites = "auto",
    scale: Kind = "auto",
    batch_size: int | None = None,
    progress: bool = True,
    **options: Any,
) -> tuple[LiftedModel, EnsemblePatchGuide]:
    """A model and a fitted guide for a trained network, whose weights stay as they are.

    The guide is a Gaussian around those weights, with the Gauss-Newton curvature of ``data`` and
    the prior that maximises the evidence. The model is the network, linearised in them.
    ``guide.summary()`` says what was chosen.

    :param likelihood: as for ``lift``, with one head.
    :param data: the rows that the network was trained on, as for ``fit``. A loader is streamed.
    :param holdout: rows that it was not trained on. They set the temperature or the noise, the size
        of the spread, and what is familiar.
    :param sites: the weights that are uncertain, in the terms of ``lift``. By default ``"all"`` of
        a small network with few outputs, the ``"patch"`` of a larger regression, and otherwise the
        ``"output"`` layer. Only linear, convolution and normalisation layers count.
    :param scale: ``"low_rank"`` or ``"kronecker"``. By default the first for a regression, where
        the weights are few enough.
    :param options: ``lift``'s ``output``, ``class_dim`` and ``ignore_index``.
    """
    check_option("scale", scale, Kind)
    if odd := options.keys() - {*_LIFT_OPTIONS}:
        raise TypeError(f"retrofit takes no {min(odd)}=. Of lift's options it has {_LIFT_OPTIONS}.")
    if isinstance(holdout, float | str) or data is None:
        raise TypeError(
            "retrofit needs the training rows as data, and any other rows as holdout=(x, y). It "
            "cannot hold out a share of the data, since the network has seen them all."
        )
    model = lift(net, likelihood, num_data=1, sites="output", prior_centre="zero", **options)
    fit = Fit(model, None)
    fit.require_direct("retrofit")
    fit.columns.learn(() if is_stream(data) else data)
    rows, held = opened(fit, data, batch_size), opened(fit, holdout, batch_size)
    assert rows is not None
    program = LinearisedProgram(model, fit.record, doubt := Doubt(is_retrofit=True))
    with randomness_kept(rows.generator, seed=0):
        survey = surveyed(program, rows.first())
        site, plan = _plan(survey, sites)
        curvature = survey.curvature(site, plan, scale, _BUDGET)
        _fit_noise(program, site, rows if held is None else held)
        program = LinearisedProgram(model, fit.record, doubt)
        watch(survey)
        doubt.heads, sums, count = {site: plan}, Sums(program, {site: curvature}), rows.num_rows
        if count and isinstance(curvature, Sketch):
            count = min(count, _MOST_SKETCHED // plan.width)
        reference = (rows, MOST_ROWS) if held is None else (held, MOST_HELD)
        total = count and count + min(reference[0].num_rows or reference[1], reference[1])
        with tqdm(total=total, unit="row", disable=not progress) as bar:
            weight = rows.num_rows / count if count and rows.num_rows else 1.0
            sums.add(
                _counted(rows.some(count) if count and weight > 1 else rows.epoch(), bar), weight
            )
            used = finish_doubt(
                sums, _BUDGET, _counted(reference[0].some(reference[1]), bar), held is None, None
            )
            bar.total = bar.n
    model.num_data = rows.num_rows or sums.rows
    doubt.summary = _summary(survey, plan, used[site], held is not None)
    if progress:
        print(doubt.summary, file=sys.stderr)
    return _pair(model, doubt, plan)


def _counted(batches: Iterable[Batch], bar: tqdm) -> Iterator[Batch]:
    for batch in batches:
        yield batch
        bar.update(batch.size)


def _plan(survey: Survey, sites: Sites) -> tuple[str, Linearisation]:
    site, distribution = next(iter(survey.each.items()))
    if len(survey.program.head.heads()) > 1 or not (
        can_widen(distribution) or has_classes(distribution)
    ):
        raise TypeError(
            "retrofit needs a likelihood with one head, whose distribution is of classes or is a "
            "normal, Student t, Laplace, log-normal, gamma, Poisson or negative binomial. For any "
            "other, use lift and fit."
        )
    if (plan := survey.linearisation(site, sites, portable=False)) is None:
        raise ValueError(
            "retrofit found no layer to linearise. It needs a linear or convolution output layer "
            f"with the rows first, weights of its own, and at most {MOST_INPUTS:,} inputs and "
            f"{MOST_OUTPUTS:,} outputs. With more than {MOST_BACKWARD} outputs for a row, nothing "
            "but pooling may follow it. Name the layer with output=, or use lift and fit."
        )
    plan.classes = has_classes(distribution)
    return site, plan


def _fit_noise(program: LinearisedProgram, site: str, rows: Batches) -> None:
    """Fit the likelihood's own parameters, such as each output's noise, to a few of the rows."""
    head = program.model.likelihood
    if not (parameters := [each for each in head.parameters() if each.requires_grad]):
        return
    count = min(max((rows.num_rows or 0) // 4, _NOISE_ROWS // 4), _NOISE_ROWS)
    looks = [look_at(program, batch.args) for batch in rows.some(count)]
    pairs = [(look.output, read[site][1]) for look, read in looks]
    if isinstance(head, Regression) and hasattr(head, "log_scale"):
        errors = (
            y.counted((centre_of(d) - y.values).square()) for _, r in looks for d, y in [r[site]]
        )
        # A network may fit an output exactly, which would make its curvature infinite.
        each = _by_output(head, list(errors)).sqrt()
        head.start_noise(each.clamp_min(1e-6 * float(each.max()) or 1e-6))
    optimizer = torch.optim.LBFGS(parameters, max_iter=25, line_search_fn="strong_wolfe")
    starts, size = [each.clone() for each in parameters], sum(len(y.values) for _, y in pairs)

    def loss() -> Tensor:
        optimizer.zero_grad()
        moves = torch.cat([(a - b).flatten() for a, b in zip(parameters, starts, strict=True)])
        terms = (y.counted(y.log_prob(head(output))).sum() for output, y in pairs)
        total = (moves.square().sum() / 8 - sum(terms)) / size  # A weak prior keeps them finite.
        total.backward()
        return total.detach()

    training = head.training
    head.eval()
    optimizer.step(loss)
    optimizer.zero_grad()
    head.train(training)
    for now, start in zip(parameters, starts, strict=True):
        now.copy_(now.where(now.isfinite(), start).clamp(start - _REACH, start + _REACH))


def _by_output(head: Regression, parts: list[Tensor]) -> Tensor:
    """The mean for each output."""
    axis = head.output_axis(parts[0].shape)
    columns = (part[..., None] if axis is None else part.movedim(axis, -1) for part in parts)
    return torch.cat([part.flatten(0, -2) for part in columns]).mean(0)


def _summary(survey: Survey, plan: Linearisation, used: float, held: bool) -> str:
    assert plan.scale is not None
    head, names = survey.program.model.likelihood, [name for block in plan.blocks for name in block]
    weights = [survey.weights[name] for name in names]
    layers = len({layer_of(block) for block in plan.blocks})
    what = f"the patch ({layers} layers)" if layers > 1 else "the output layer"
    if any(weight.role == "other" for weight in weights):
        what = f"{layers} layer" + "s" * (layers > 1)
    found = [f"{used:.3g} effective parameters"]
    if head.tempers == "logits":
        found.append(f"temperature {float(head.temperature):.3g}")
    elif head.name in ("normal", "student_t"):
        found.append(
            f"noise {float((head.get_parameter('log_scale').exp() * head.temperature).mean()):.3g}"
        )
    source = "held-out rows" if held else "the training rows alone (see holdout=)"
    return (
        f"Linearised {what}, {sum(weight.value.numel() for weight in weights):,} weights, with a "
        f"{plan.scale.name} scale; from the evidence and {source}: {', '.join(found)}."
    )


def _pair(
    model: LiftedModel, doubt: Doubt, plan: Linearisation
) -> tuple[LiftedModel, EnsemblePatchGuide]:
    """The model with the linearised weights as its sites, and the guide that takes their scale."""
    scale, plan.scale = plan.scale, None
    assert scale is not None
    model.set_sites([name for block in plan.blocks for name in block])
    priors = zip(plan.blocks, (scale.size * scale.priors).tolist(), strict=True)
    model.prior.scales = {name: prior for block, prior in priors for name in block}
    doubt.is_linear = any(role != "output" for role in model.site_map.roles.values())
    doubt.stamp, guide = stamp_of(model.bind()), EnsemblePatchGuide.map(model)
    guide.state.take_scale(guide, scale, plan.blocks)
    fit = resolve(model, guide, to_change=True)
    model.doubt = doubt
    fit.mark_fitted()
    return model, guide
