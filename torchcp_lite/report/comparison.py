"""The outcome of a comparison: a table, a recommendation, and a page to hand on."""

import math
import os
import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, cast

from .._fit.evaluation import Evaluation, Summary
from ..metrics.drawing import LIMIT_LINE, LITERAL_TEXT, can_draw
from ..plots.summaries import draw_figures
from .methods import Method
from .page import Block, Picture, Table, Text, as_html, save_page

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

#: The table's columns in their order: each metric's key, and its heading.
_COLUMNS = {
    "coverage": "coverage",
    "risk": "risk",
    "set_size": "set size",
    "flagged_share": "flagged",
    "interval_width": "width",
    "interval_score": "interval score",
    "worst_class_coverage": "worst class",
    "worst_group_coverage": "worst group",
    "empty_rate": "empty sets",
    "accepted_share": "accepted",
    "accepted_error": "error",
    "precision": "precision",
    "recall": "recall",
    "false_positive_rate": "false positives",
    "ece": "ECE",
    "log_loss": "log loss",
}
#: The figure of all methods has a panel for at most this many of the table's columns.
_MOST_PANELS = 5
#: These columns never get a panel.
_MINOR_COLUMNS = ("empty_rate", "log_loss")
#: A method is called *even* if no class or group falls further than this below the target.
_ALLOWED_SHORTFALL = 0.05
#: A log loss is clearly worse than the best one if it is more than this many times as large.
_CLEARLY_WORSE = 1.02
#: A cost that is within this share above the least cost counts as hardly any higher.
_NEGLIGIBLE_COST = 0.01
#: A method is not ranked if its fits warned and its cost is over this many times the least cost.
#: Its sets then mostly hold every class, for lack of samples.
_USELESS_GROWTH = 5
#: What the recommended method is praised for: the first of these metrics that it has.
_MERITS = {
    "accepted_share": "the largest share accepted",
    "interval_score": "the best interval score",
    "set_size": "the smallest sets",
    "flagged_share": "the smallest masks",
}
_CAVEAT = (
    "Choosing a method on the samples that then calibrate it makes the guarantee approximate. For "
    "an exact one, calibrate on other samples."
)


class Cost(NamedTuple):
    """The number by which methods are ranked, and its standard deviation between splits."""

    mean: float
    noise: float


class Result(NamedTuple):
    """What a comparison measured of one method."""

    method: Method
    #: Each metric's mean over the splits.
    means: dict[str, float]
    #: Each metric's standard deviation between splits; for the worst class or group, its standard
    #: error.
    spreads: dict[str, float]
    #: A 97.5% upper confidence bound on the coverage of the worst class or group; 1 without any.
    worst_bound: float
    #: The text of the first ``CalibrationWarning`` on any split; empty if there was none.
    notes: list[str]
    #: The first split, for the figures.
    evaluation: Evaluation
    summary: Summary

    @property
    def cost(self) -> Cost:
        """What is to be small: the share that is refused, or else the size of the regions."""
        if "accepted_share" in self.means:
            return Cost(1 - self.means["accepted_share"], self.spreads["accepted_share"])
        size_keys = ["set_size", "interval_score"]
        # Under RiskControl, which alone reports a risk, the flagged share is the size of a mask.
        if "risk" in self.means:
            size_keys.append("flagged_share")
        key = next((key for key in size_keys if key in self.means), None)
        if key is None or math.isnan(self.means[key]):
            return Cost(math.inf, noise=0.0)
        if math.isinf(self.means[key]):
            return Cost(self.means[key], noise=0.0)
        return Cost(self.means[key], self.spreads[key])

    @property
    def is_even(self) -> bool:
        """Whether no class or group is covered much less than the target, beyond its noise."""
        return self.worst_bound >= 1 - self.method.rule.alpha - _ALLOWED_SHORTFALL


@dataclass(frozen=True)
class Comparison:
    """The result of ``compare``. Print it, show it in a notebook, or save it as a page.

    Args:
        results: Each method's measurements, by name. ``compare`` builds this object for you.
        rows: The number of samples.
        repeats: The number of splits.
        class_names: The names for its figures.
    """

    results: dict[str, Result]
    rows: int
    repeats: int
    class_names: list[str] | None

    def to_dict(self) -> dict[str, dict[str, float]]:
        """Return each method's metrics, as means over the random splits.

        Each metric's standard deviation is under the key ``<metric>_std``. The worst class's or
        group's coverage is pooled over all the splits instead, and its ``_std`` is a standard
        error.
        """
        table = {}
        for name, result in self.results.items():
            spreads = {f"{key}_std": spread for key, spread in result.spreads.items()}
            table[name] = result.means | spreads
        return table

    @property
    def recommended(self) -> str:
        """The name of the best method.

        That is the one with the smallest sets, the best interval score, or the largest accepted
        share. Among methods that are about equally good it prefers the simplest, unless another has
        a clearly lower log loss.

        If it can, it avoids methods whose coverage of some class or group is below 1 − alpha − 0.05
        by more than chance explains.
        """
        ranked = self._ranked()
        even = [name for name in ranked if self.results[name].is_even]
        if even:
            return self._smallest(even)
        return self._smallest(ranked)

    @property
    def code(self) -> str:
        """The line of Python that builds the recommended method around ``model``."""
        return self.results[self.recommended].method.code()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page, with figures of all methods and of the best.

        Args:
            path: The HTML file to write.
        """
        title = "Comparison of conformal prediction methods"
        blocks = [Text(title, "h1"), *self._blocks(), *self._figure_blocks()]
        save_page(path, title, as_html(blocks))

    def __repr__(self) -> str:
        table = self._table()
        name_width, *widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = []
        for name, *cells in table:
            aligned = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
            lines.append("  ".join([name.ljust(name_width), *aligned]))
        advice = textwrap.fill(self._advice(), width=100)
        notes = [textwrap.fill(note, width=100) for note in self._notes()]
        return "\n\n".join(["\n".join(lines), advice, f"    {self.code}", *notes])

    def _repr_html_(self) -> str:
        return as_html(self._blocks())

    def _blocks(self) -> list[Block]:
        headings, *lines = self._table()
        recommended = self.recommended
        tones = ["good" if name == recommended else "" for name in self.results]
        table = Table(headings, lines, tones)
        return [Text(self._advice()), Text(self.code, "pre"), table, *map(Text, self._notes())]

    # Choosing a method. The results are in order, with the simplest method first.

    def _ranked(self) -> list[str]:
        """List the methods that can be ranked against each other.

        They have the same :func:`_goal` as the first method. A method is left out if it had too few
        samples, and so gave sets that hold nearly everything. The list is not sorted by cost.
        """
        first = next(iter(self.results.values()))
        comparable = {
            name: result for name, result in self.results.items() if _goal(result) == _goal(first)
        }
        least_cost = min(result.cost.mean for result in comparable.values())
        cost_limit = _USELESS_GROWTH * max(1, least_cost)
        return [
            name
            for name, result in comparable.items()
            if not result.notes or result.cost.mean <= cost_limit
        ]

    def _smallest(self, names: list[str]) -> str:
        """Pick the first, and so simplest, method whose cost is the least but for noise.

        A method with a clearly better log loss takes its place, if its cost is hardly any higher.
        """
        costs = {name: self.results[name].cost for name in names}
        least = min(costs.values())
        standard_error = least.noise / self.repeats**0.5
        simplest = next(name for name in names if costs[name].mean <= least.mean + standard_error)
        tolerance = max(least.noise, _NEGLIGIBLE_COST * least.mean)
        affordable = [name for name in names if costs[name].mean <= least.mean + tolerance]
        log_losses = {
            name: self.results[name].means.get("log_loss", math.inf)
            for name in (simplest, *affordable)
        }
        loss_limit = _CLEARLY_WORSE * min(log_losses.values())
        return next(name for name, loss in log_losses.items() if loss <= loss_limit)

    # The text around the table.

    def _advice(self) -> str:
        name = self.recommended
        sentences = [f"Recommended: {name}.", self._reason_for(name)]
        ranked = self._ranked()
        unranked = [other for other in self.results if other not in ranked]
        if unranked:
            sentences.append(
                f"Not ranked, for another level or too few samples: {'; '.join(unranked)}."
            )
        calibrator_advice = self._calibrator_advice(self.results[name])
        if calibrator_advice is not None:
            sentences.append(calibrator_advice)
        return " ".join(sentences)

    def _reason_for(self, recommended: str) -> str:
        result = self.results[recommended]
        if result.cost.mean == math.inf:
            return "It is only the first: none gives regions of a finite size to rank by."
        merit = next((text for key, text in _MERITS.items() if key in result.means), "")
        shortfall = f"more than {100 * _ALLOWED_SHORTFALL:g} points below the target"
        if not result.is_even:
            return f"It has {merit}. But every useful method leaves a class or group {shortfall}."
        smallest = self._smallest(self._ranked())
        if recommended != smallest:
            return (
                f"It has {merit} of those that leave no class or group {shortfall}. "
                f"If only the average matters, take {smallest}."
            )
        return f"It has {merit}, within the noise."

    def _calibrator_advice(self, chosen: Result) -> str | None:
        """Name the calibrator with the best log loss, if that of ``chosen`` is clearly worse.

        Methods are chosen mainly for their regions, which may not gain from better probabilities.
        """
        log_losses = [
            (result.means["log_loss"], name)
            for name, result in self.results.items()
            if "log_loss" in result.means
        ]
        if not log_losses:
            return None
        least_loss, best_name = min(log_losses)
        is_clearly_worse = chosen.means.get("log_loss", 0) > _CLEARLY_WORSE * least_loss
        if not is_clearly_worse:
            return None
        calibrator = self.results[best_name].method.calibrator
        choice = "no calibrator" if calibrator is None else type(calibrator).__name__
        return (
            f"If you use the probabilities too, {choice} takes the log loss from "
            f"{chosen.means['log_loss']:.3f} to {least_loss:.3f}."
        )

    def _notes(self) -> list[str]:
        """Give the paragraphs under the table: how it was made, any warnings, and a caveat."""
        targets = sorted({1 - result.method.rule.alpha for result in self.results.values()})
        targets_text = " and ".join(f"{target:g}" for target in targets)
        notes = [
            f"Target {targets_text}. Means of {self.repeats} random splits of {self.rows:,} "
            "samples into halves, one to calibrate and one to test; ± is the standard deviation "
            "between splits, or for the worst class and group the standard error."
        ]
        methods_by_warning: dict[str, list[str]] = {}
        for name, result in self.results.items():
            for warning in result.notes:
                methods_by_warning.setdefault(warning, []).append(name)
        for warning, names in methods_by_warning.items():
            notes.append(f"On some splits, for {'; '.join(names)}: {warning}")
        return [*notes, _CAVEAT]

    # The table and the figures.

    def _measured_keys(self) -> list[str]:
        """List the keys of the columns for which any method has a value."""
        measured = {key for result in self.results.values() for key in result.means}
        return [key for key in _COLUMNS if key in measured]

    def _table(self) -> list[list[str]]:
        """Give the text of the table's cells: a row of headings, and then one for each method."""
        keys = self._measured_keys()
        table = [["method", *(_COLUMNS[key] for key in keys)]]
        for name, result in self.results.items():
            table.append([name, *(_format_cell(result, key) for key in keys)])
        return table

    def _figure_blocks(self) -> list[Block]:
        """Draw all methods together, and then the recommended and the smallest one in detail."""
        if not can_draw():
            return [Text("Figures need matplotlib.")]
        blocks: list[Block] = [Text("All methods", "h2")]
        blocks.append(Picture("methods", self._overview(), is_wide=True))
        detailed = [self.recommended]
        smallest = self._smallest(self._ranked())
        if smallest not in detailed:
            detailed.append(smallest)
        for name in detailed:
            result = self.results[name]
            figures = draw_figures(result.summary, result.evaluation, self.class_names)
            blocks.append(Text(f"{name}, on one split", "h2"))
            blocks += [Picture(title, figure) for title, figure in figures.items()]
        return blocks

    def _overview(self) -> "Figure":
        """Draw a panel for each of the table's main columns, with a line for each method."""
        from matplotlib.figure import Figure

        keys = [key for key in self._measured_keys() if key not in _MINOR_COLUMNS][:_MOST_PANELS]
        size = (2.5 + 2.1 * len(keys), 1 + 0.35 * len(self.results))
        figure = Figure(figsize=size, layout="constrained")
        (panels,) = figure.subplots(1, len(keys), sharey=True, squeeze=False)
        for ax, key in zip(panels, keys, strict=True):
            self._draw_column(ax, key)
        names = [textwrap.shorten(name, 40, placeholder="...") for name in self.results]
        panels[0].set_yticks(range(len(names)), names, **LITERAL_TEXT)
        panels[0].set_ylim(len(names) - 0.5, -0.5)  # the first method is at the top
        return figure

    def _draw_column(self, ax: "Axes", key: str) -> None:
        recommended = self.recommended
        for line, (name, result) in enumerate(self.results.items()):
            mean = result.means.get(key, math.nan)
            if math.isfinite(mean):
                colour = "tab:green" if name == recommended else "0.35"
                ax.errorbar(mean, line, xerr=result.spreads[key], fmt="o", color=colour)
        for target in {_target_of(result, key) for result in self.results.values()} - {None}:
            ax.axvline(cast("float", target), **LIMIT_LINE)
        ax.set_title(_COLUMNS[key])
        ax.locator_params(axis="x", nbins=4)
        ax.grid(axis="y", alpha=0.3)


def _goal(result: Result) -> tuple[float, str | None, str]:
    """Say what a method is after: its level, its kind of result, and the sides that it bounds.

    The kind of result is a key such as ``"accepted"``, or None for sets and intervals.
    """
    rule = result.method.rule
    return rule.alpha, rule.answer_key, rule.task.side


def _target_of(result: Result, key: str) -> float | None:
    """Give the value that a method aims at in a column, if it aims at any."""
    if key.startswith("worst_"):
        return 1 - result.method.rule.alpha
    rule = result.evaluation.pipeline.rule  # the fitted copy
    for claim in rule._claims() if rule is not None else ():
        if claim.metric == key:
            return float(claim.figure(claim.alpha))
    return None


def _format_cell(result: Result, key: str) -> str:
    if key not in result.means:
        return ""
    mean = result.means[key]
    if not math.isfinite(mean):
        return str(mean)
    spread = result.spreads[key]
    if key.startswith("interval"):  # in the target's units, so of any magnitude
        return f"{mean:.4g} ± {spread:.2g}"
    return f"{mean:.3f} ± {spread:.3f}"
