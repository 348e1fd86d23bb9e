"""Give a pretrained network the rows that were held out, once they have made their choices."""

from collections.abc import Iterator
from itertools import chain

from .._core.batches import Batch
from .._core.processes import randomness_kept
from .rates import StepHooks
from .recipe import Recipe
from .steps import Stepper
from .units import in_standard_units

_FIRST_FACTOR = 0.5
"""The rate starts at this share of the run's, and falls to zero."""


def gains_from_held_out_rows(recipe: Recipe, stepper: Stepper, stopped_early: bool) -> bool:
    """Whether a whole run fine-tuned a network, on rows and at a rate that ``fit`` chose itself."""
    model, options = recipe.fit.lifted, stepper.options
    ours = isinstance(options.holdout, str) and options.schedule is not None
    if model is None or not (ours and recipe.split.carved):
        return False
    weights = {*model.bind().points, *model.site_names}
    pretrained = weights <= model.prior.centred
    return pretrained and not (stopped_early or options.patience or options.resamples)


def train_on_held_out_rows(recipe: Recipe, stepper: Stepper) -> None:
    """Take one pass over them, in turn with training batches, so that those are not forgotten.

    The temperature stays. The Laplace pass has to come afterwards, since the features move.
    """
    fit, ending, choice = recipe.fit, recipe.ending(), recipe.choose()
    held, train = recipe.split.held, recipe.split.train
    assert fit.lifted is not None and held is not None

    def batches() -> Iterator[Batch]:
        pairs = zip(held.epoch(), train.epoch(recipe.epochs, recipe.seed), strict=False)
        return chain.from_iterable(pairs)

    steps = -(-2 * min(len(held), len(train)) // stepper.options.accumulate)
    factors = (_FIRST_FACTOR * (1 - step / steps) for step in range(steps))
    hooks = StepHooks(lambda: ending.parameters, lambda: None, lambda: next(factors))
    try:
        ending.set_spread(recipe.noise.spread)
        fit.lifted.train()
        for layer in fit.lifted.bind().frozen_norms():
            layer.eval()
        with in_standard_units(ending.units), hooks.attached(stepper.optimizer):
            with randomness_kept(train.generator, recipe.seed + recipe.shard.rank):
                stepper.epoch(recipe, batches(), lambda _: None)
            ending.set_spread(0.0)
            ending.measure_norms()
            ending.measure_components()
    finally:
        ending.set_spread(choice.spread or 0.0)
