"""The methods that a comparison tries, and the code that builds each."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, cast

from torch import Tensor, nn

from .._inputs.samples import Samples
from .._storage.settings import Configured
from ..calibration import Calibrator, IsotonicCalibration, PlattScaling, TemperatureScaling
from ..conformal import RiskControl, Rule, SplitConformal, false_negative_rate, miscoverage_rate
from ..conformal.drift.statistics import OutputSpec
from ..conformal.split.rule import as_rule
from ..scores import APS, CQR, LAC, PAS, RAPS, MultiLabel, Residual, ScaledResidual, Score


class Method(NamedTuple):
    """A rule behind a calibrator. ``grouped`` gives it a threshold for each group."""

    rule: Rule
    calibrator: Calibrator | None = None
    grouped: bool = False
    from_logits: bool = True

    def code(self) -> str:
        """A line that builds it around ``model``."""
        calibrator = "" if self.calibrator is None else f", calibrator={_code(self.calibrator)}"
        note = "  # with groups in its batches and calls" * self.grouped
        kind = "" if self.from_logits else ", from_logits=False"
        return f"ConformalModel(model, {_code(self.rule)}{calibrator}{kind}){note}"


def _code(value: Any) -> str:
    if isinstance(value, list | tuple | nn.ModuleList):
        return f"[{', '.join(map(_code, value))}]"
    if not isinstance(value, Configured):
        return getattr(value, "__name__", None) or repr(value)
    parameters, arguments = inspect.signature(type(value)).parameters, []
    for name, setting in value.settings().items():
        default = setting if name in value._automatic else parameters[name].default
        if default is inspect.Parameter.empty and parameters[name].kind.name != "KEYWORD_ONLY":
            arguments.append(_code(setting))
        elif name == "alpha" or _code(setting) != _code(default):
            arguments.append(f"{name}={_code(setting)}")
    return f"{type(value).__name__}({', '.join(arguments)})"


def usual_methods(rows: Samples, alpha: float) -> dict[str, Method]:
    """Those that suit these outputs and targets, the simplest first."""
    output, target = rows.output, rows.target
    kind = OutputSpec.guess(output, target)
    if kind.regression:
        _refuse_other_labels(target)
        methods = {n: Method(SplitConformal(s, alpha)) for n, s in _regression_scores(rows).items()}
    elif kind.multilabel and output.shape[1:].numel() > 1:
        name, rule = "all labels", cast("Rule", SplitConformal(MultiLabel(), alpha))
        if output.ndim > 2:
            name, rule = "share of pixels", RiskControl(MultiLabel(), false_negative_rate, alpha)
        methods = {
            name: Method(rule),
            f"{name}, temperature": Method(rule, TemperatureScaling()),
            f"{name}, Platt": Method(rule, PlattScaling()),
        }
        if output.ndim != 3 and output.shape[1] > 1:
            each = RiskControl(MultiLabel(), false_negative_rate, alpha, by_class=True)
            methods["each label"] = Method(each)
    elif output.ndim > 2:
        methods = {
            name: Method(RiskControl(LAC(), miscoverage_rate, alpha), calibrator)
            for name, calibrator in (("LAC", None), ("LAC, temperature", TemperatureScaling()))
        }
        methods["LAC by class"] = Method(RiskControl(LAC(), miscoverage_rate, alpha, by_class=True))
    else:
        methods = {
            "LAC": Method(SplitConformal(LAC(), alpha)),
            "LAC, temperature": Method(SplitConformal(LAC(), alpha), TemperatureScaling()),
            "LAC, Platt": Method(SplitConformal(LAC(), alpha), PlattScaling()),
            "LAC, isotonic": Method(SplitConformal(LAC(), alpha), IsotonicCalibration()),
            "LAC by class": Method(SplitConformal(LAC(), alpha, by_class=True)),
            "PAS, temperature": Method(SplitConformal(PAS(), alpha), TemperatureScaling()),
            "APS": Method(SplitConformal(APS(), alpha)),
            "APS, temperature": Method(SplitConformal(APS(), alpha), TemperatureScaling()),
            "RAPS, temperature": Method(SplitConformal(RAPS(), alpha), TemperatureScaling()),
        }
    name, first = next(iter(methods.items()))
    if rows.groups is not None and (kind.regression or output.ndim <= 2):
        methods[f"{name} by group"] = first._replace(grouped=True)
    return methods


def _refuse_other_labels(target: Tensor) -> None:
    """Two whole numbers, or 0 and 1 beside marks such as 255 or -100, are seldom quantities."""
    values = target[~target.isnan()].double().unique()
    if len(values) > 4 or (values != values.round()).any():
        return
    is_mark = (values < 0) | (values >= 99)
    if len(values) <= 2 or ((is_mark | (values <= 1)).all() and is_mark.sum() <= 2):
        raise ValueError(
            f"target holds only the values {values.long().tolist()}; expected labels of 0 and 1, "
            "or the numbers of a regression. For other labels, pass target == positive. For a "
            "value to leave out, pass methods=[RiskControl(MultiLabel(), false_negative_rate, "
            "ignore_index=...)]. For a regression, pass methods=[Residual()]."
        )


def _regression_scores(rows: Samples) -> dict[str, Score]:
    output, target = rows.output, rows.target
    if output.numel() != 2 * target.numel() or output.shape[-1] != 2:
        return {"Residual": Residual()}
    # Any reading of the pair keeps the guarantee; a wrong one only shows as wide intervals.
    first, second = output.unbind(dim=-1)
    scores: dict[str, Score] = {}
    if (first <= second).double().mean() > 0.9:
        scores |= {"CQR": CQR(), "CQR, each tail": CQR(symmetric=False)}
    spreads = ("std", "variance") if (second > 0).all() else ("log_std", "log_variance")
    if not scores or abs(float((target.reshape(first.shape) > first).double().mean()) - 0.5) < 0.2:
        scores |= {f"ScaledResidual, {s}": ScaledResidual(s) for s in spreads}  # type: ignore[arg-type]
    return scores


def given_methods(methods: Mapping[str, Any] | Sequence[Any], alpha: float) -> dict[str, Method]:
    """From rules, scores and calibrators, alone or in pairs, by name or in a list."""
    if not isinstance(methods, Mapping | list | tuple) or not methods:
        raise TypeError(f"methods must be a non-empty dict or list, got {methods!r}.")
    if isinstance(methods, Mapping):
        return {str(name): _method(parts, alpha) for name, parts in methods.items()}
    found = [_method(parts, alpha) for parts in methods]
    return {", ".join(_code(part) for part in one[:2] if part is not None): one for one in found}


def _method(given: Any, alpha: float) -> Method:
    parts = [p for p in (given if isinstance(given, list | tuple) else [given]) if p is not None]
    calibrators = [part for part in parts if isinstance(part, Calibrator)]
    others = [part for part in parts if not isinstance(part, Calibrator)]
    if parts and max(len(calibrators), len(others)) == 1:
        with suppress(TypeError):
            return Method(as_rule(next(iter(others), LAC()), alpha), next(iter(calibrators), None))
    raise TypeError(
        f"A method is {given!r}; expected a rule, a score or a calibrator, or a pair such as "
        "(SplitConformal(APS()), TemperatureScaling())."
    )
