"""``export``: the draws that ``predict`` would make, and their mixture, as one module."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Self, cast

import torch
from torch import Tensor, nn

from .._core.file import Location, located
from .._core.precision import without_autocast
from .._core.processes import GLOBAL_STATE, Seed, seed_from
from .._core.tensors import Data, as_tensors, lengths_in, map_tensors, require_memory
from .._program.program import Sample
from ..network.lifted import LiftedModel
from ..prediction.averaging import class_sums
from ..prediction.conformal import Conformal
from ..prediction.densities import mixture_moments
from ..prediction.draws import Draws
from ..prediction.fit import Source
from ..prediction.kinds import resolve
from ..prediction.result import ClassPrediction
from .members import Member, Moments, member_of
from .passes import Passes


def export(
    model: LiftedModel,
    guide: Source,
    *,
    num_samples: int | None = None,
    seed: Seed = 0,
    site: str | None = None,
    unfamiliarity: bool = False,
    conformal: Conformal | None = None,
    prob: float = 0.9,
) -> "Served":
    """A frozen copy of the fit, for ``torch.export``, ``torch.compile`` and ONNX.

    It takes what the network takes, and returns the ``mean``, ``uncertainty`` and ``disagreement``
    of ``predict`` with the same arguments, differentiably. It holds the shared weights once, and
    runs all draws in one pass unless the network's code rules that out.

    :param unfamiliarity: return that too, as a fourth output.
    :param conformal: return its ``sets`` last, or its interval's ``lower`` and ``upper`` ends. It
        has to be calibrated on a prediction of the same fit, with the same ``num_samples``.
    :param prob: their coverage.
    """
    fit = resolve(model, guide)
    fit.require_direct("export")
    if conformal is not None and not isinstance(conformal, Conformal):
        raise TypeError(f"conformal must be a Conformal, not {conformal!r:.60}.")
    with torch.inference_mode(False), torch.no_grad(), GLOBAL_STATE:
        draws = Draws(fit, num_samples, seed=seed_from(seed), unfamiliarity=unfamiliarity)
        members, weights = [], []
        for number, member in enumerate(draws.members):
            first = next(later := member.samples((None,), {}))
            drawn = (first.values[name] for name in first.varying if name in first.values)
            require_memory(
                2 * math.ceil(1 / (first.weight or 1)) * sum(value.nbytes for value in drawn),
                f"The weights of {draws.count:,} draws",
                "Lower num_samples.",
                draws.place.device,
            )
            samples = [first, *later]
            members.append(member_of(member, samples, site, unfamiliarity and number == 0))
            weights += _weights_of(samples, members[-1].normals)
        like = members[0].likelihood.temperature
        served = Served(members, like.new_tensor(weights), unfamiliarity, conformal, prob)
        return served.requires_grad_(False).eval()


def _weights_of(samples: Sequence[Sample], normals: Tensor | None) -> list[float]:
    if normals is None:
        return [sample.weight for sample in samples]
    return [samples[0].weight / len(normals)] * len(normals)


class Served(nn.Module):
    """What ``export`` returns: it mixes draws as ``predict`` does, into its ``output_names``."""

    weights: Tensor
    limits: Tensor

    def __init__(
        self,
        members: Sequence[Member],
        weights: Tensor,
        unfamiliarity: bool,
        conformal: Conformal | None,
        prob: float,
    ) -> None:
        super().__init__()
        self.members, self.rule = (
            nn.ModuleList(members),
            None if conformal is None else conformal.rule,
        )
        self.output_names = [
            "mean",
            "uncertainty",
            "disagreement",
            *["unfamiliarity"] * unfamiliarity,
        ]
        self.register_buffer("weights", weights)
        if conformal is not None:
            self.register_buffer("limits", conformal.limits(prob).to(weights, copy=True))
            self.output_names += ["sets"] if conformal.rule.has_classes else ["lower", "upper"]
        likelihood, site = members[0].likelihood, members[0].site
        passes = next(module for module in members[0].modules() if isinstance(module, Passes))
        self.class_dim = likelihood.heads()[site].class_dim
        self.inputs = (
            ()
            if isinstance(passes.net, torch.jit.ScriptModule)
            else tuple(inspect.signature(passes.net.forward).parameters)
        )

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode."""
        return super().train(False)

    def save_onnx(self, path: Location, example: Data) -> None:
        """Write an ONNX file whose outputs have the ``output_names``. It needs ``onnxscript``.

        :param example: inputs with at least two rows. A mapping's keys name the file's inputs. The
            rows may be any number, and so may any length that the network leaves free.
        """
        example = as_tensors(example)
        if min(lengths_in(example), default=0) < 2:
            raise ValueError("The example needs two rows or more, or the file would take only one.")
        self(example)  # Only a call outside the tracer can check how the network treats its rows.
        free = map_tensors(lambda t: cast(Tensor, [torch.export.Dim.AUTO] * t.dim()), example)
        program = torch.export.export(self, (example,), dynamic_shapes=(free,), strict=False)
        converted = torch.onnx.export(program, dynamo=True, verbose=False)
        assert converted is not None
        graph, inputs = converted.model.graph, list(example) if isinstance(example, Mapping) else []
        # The exporter's own options would leave an inner value with the same name, such as "mean".
        for value in (value for node in graph for value in node.outputs):
            if value.name in (*inputs, *self.output_names):
                value.name = f"inner_{value.name}"
        for values, names in ((graph.inputs, inputs), (graph.outputs, self.output_names)):
            for value, name in zip(values, names, strict=False):
                value.name = name
        converted.save(located(path))

    def forward(self, x: Data = None, *more: Data, **named: Data) -> tuple[Tensor, ...]:
        if named:
            x = {**dict(zip(self.inputs, () if x is None else (x, *more), strict=False)), **named}
        elif more:
            x = (x, *more)
        results = [member(x) for member in self.members]
        mixed = self._mixed([moments for by_pass, _ in results for moments in by_pass])
        outputs = mixed | {"unfamiliarity": results[0][1]}
        return tuple(outputs[name] for name in self.output_names)

    @without_autocast
    def _mixed(self, passes: Sequence[Moments]) -> dict[str, Tensor]:
        values = torch.cat([moments.values for moments in passes])
        variances = [moments.variance for moments in passes if moments.variance is not None]
        if self.rule is not None and self.rule.has_classes == bool(variances):
            raise TypeError("This Conformal was calibrated on another kind of prediction.")
        if not variances:
            class_dim = None if passes[0].binary else self.class_dim
            mixed = ClassPrediction(
                *class_sums(self.weights, values), self.weights, None, class_dim
            )
            outputs = {name: getattr(mixed, name) for name in self.output_names[:3]}
            if self.rule is not None:
                outputs["sets"] = self.rule.sets(mixed.log_probs, self.limits)
            return outputs
        added: Tensor | float = 0.0
        if any(moments.epistemic is not None for moments in passes):
            parts = [
                torch.zeros_like(m.values) if m.epistemic is None else m.epistemic for m in passes
            ]
            added = torch.tensordot(self.weights, torch.cat(parts), 1)
        mean, aleatoric, epistemic = mixture_moments(
            self.weights, values, torch.cat(variances), added
        )
        outputs = {"mean": mean, "uncertainty": aleatoric + epistemic, "disagreement": epistemic}
        if self.rule is not None:
            outputs["lower"], outputs["upper"] = self.rule.interval(
                mean, outputs["uncertainty"], self.limits
            )
        return outputs
