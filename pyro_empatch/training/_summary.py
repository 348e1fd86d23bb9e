"""The line in which ``fit`` says what it held out and what it chose."""

from .._fits import Fit
from ._choice import Choice
from ._history import History
from ._holdout import Split, is_mixture


def summarise(fit: Fit, split: Split, history: History, choice: Choice) -> str:
    """Empty where nothing was there to be chosen."""
    if fit.lifted is None or not (is_mixture(fit) or split.held is not None or choice.averaged):
        return ""
    names = {0.0: "the last weights", 1.0: "the averaged weights"}
    weights = names.get(choice.averaged, f"weights {choice.averaged:.0%} averaged")
    if split.folds:
        assert split.folds[0].held is not None
        count, size = len(split.folds), split.folds[0].held.num_rows
        trials = f"{count} trial run" + "s" * (count > 1)
        rows = f"Trained on all rows, after {trials} without {size} of them"
    elif split.held is None:
        return f"Held out no rows, so nothing is calibrated (see holdout=); kept {weights}."
    elif split.carved:
        rows = f"Held out {history.held_out:,} of {fit.lifted.num_data:,} rows"
    else:
        rows = "Held out the rows of holdout="
    chosen, heads = [weights], fit.lifted.likelihood.heads()
    if fit.components is not None and fit.components.adaptive.sigma:
        chosen.append(f"σ = {fit.guide.sigma:.2g} ({history.sigma[-1]:.2g} in training)")
    for site in choice.calibration:
        name = "temperature" if heads[site].tempers == "logits" else "noise factor"
        owner = f"{site}'s " * (len(heads) > 1)
        chosen.append(f"{owner}{name} {float(heads[site].temperature):.3g}")
    return f"{rows}; chose {', '.join(chosen)}."
