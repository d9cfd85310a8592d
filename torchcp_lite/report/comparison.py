"""The outcome of a comparison: a table, a recommendation, and a page to hand on."""

import base64
import html
import importlib.util
import io
import math
import os
import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from .._fit.evaluation import Evaluation, Summary
from .._storage.files import write_file
from ..metrics.drawing import PLAIN
from ..plots.summaries import draw_figures
from .methods import Method

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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
_SHORTFALL = 0.05  # of a class or group, below which a method counts as even
_CLEARLY = 1.02  # times the best log loss
_SCANT_GROWTH = 5  # sets that grow more than this, with a warning, mostly hold everything
_BEST = {
    "accepted_share": "the largest share accepted",
    "interval_score": "the best interval score",
    "set_size": "the smallest sets",
    "flagged_share": "the smallest masks",
}
_CAVEAT = (
    "Choosing a method on the samples that then calibrate it makes the guarantee approximate. For "
    "an exact one, calibrate on other samples."
)
_STYLE = """<style>
.torchcp {font: 15px/1.5 system-ui, sans-serif; max-width: 1150px; margin: 1em auto; padding: 0 1em}
.torchcp table {border-collapse: collapse; font-variant-numeric: tabular-nums}
.torchcp td, .torchcp th {padding: .3em .7em; text-align: right; border-bottom: 1px solid #8884}
.torchcp td {white-space: nowrap}
.torchcp tr > :first-child {text-align: left}
.torchcp .chosen {background: #2a72; font-weight: 600}
.torchcp pre {background: #8882; padding: .7em; white-space: pre-wrap}
.torchcp img {width: 360px; max-width: 100%}
.torchcp img.wide {width: auto}
</style>"""


class Result(NamedTuple):
    """One method's means and their noise, its warnings, and its first split for the figures."""

    method: Method
    means: dict[str, float]
    spreads: dict[str, float]
    #: The worst class or group is covered at most this often, but for a chance of 2.5%.
    worst_bound: float
    notes: list[str]
    evaluation: Evaluation
    summary: Summary

    @property
    def cost(self) -> tuple[float, float]:
        """What is to be small, and its noise."""
        if "accepted_share" in self.means:
            return 1 - self.means["accepted_share"], self.spreads["accepted_share"]
        sizes = ["set_size", "interval_score"] + ["flagged_share"] * ("risk" in self.means)
        key = next((k for k in sizes if k in self.means), None)
        if key is None or math.isnan(self.means[key]):
            return math.inf, 0.0
        return self.means[key], self.spreads[key] if math.isfinite(self.means[key]) else 0.0

    @property
    def is_even(self) -> bool:
        """Whether no class or group is covered much less than the target, beyond its noise."""
        return self.worst_bound >= 1 - self.method.rule.alpha - _SHORTFALL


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
        """By method, each metric's mean, and its noise under ``<metric>_std``."""
        return {
            name: result.means | {f"{key}_std": value for key, value in result.spreads.items()}
            for name, result in self.results.items()
        }

    def _smallest(self, names: list[str]) -> str:
        """Pick the simplest of those that the splits cannot tell from the smallest.

        One with clearly better probabilities takes its place, if that costs next to nothing.
        """
        costs = {name: self.results[name].cost[0] for name in names}
        least, noise = min(self.results[name].cost for name in names)
        first = next(name for name in names if costs[name] <= least + noise / self.repeats**0.5)
        free = [name for name in names if costs[name] <= least + max(noise, 0.01 * least)]
        losses = {n: self.results[n].means.get("log_loss", math.inf) for n in (first, *free)}
        return next(n for n, loss in losses.items() if loss <= _CLEARLY * min(losses.values()))

    def _ranked(self) -> list[str]:
        """Those that answer what the first does, at its level, and with more than everything."""
        rules = {name: result.method.rule for name, result in self.results.items()}
        goals = {n: (r.alpha, r.answer_key, r.task.side) for n, r in rules.items()}
        alike = {n: r for n, r in self.results.items() if goals[n] == next(iter(goals.values()))}
        most = _SCANT_GROWTH * max(1, min(result.cost[0] for result in alike.values()))
        return [
            name for name, result in alike.items() if not result.notes or result.cost[0] <= most
        ]

    @property
    def recommended(self) -> str:
        """The method with the smallest regions, of those that treat classes and groups evenly."""
        ranked = self._ranked()
        return self._smallest([name for name in ranked if self.results[name].is_even] or ranked)

    @property
    def code(self) -> str:
        """The line that builds it around ``model``."""
        return self.results[self.recommended].method.code()

    def _advice(self) -> str:
        name, smallest = self.recommended, self._smallest(self._ranked())
        result = self.results[name]
        best = next((text for key, text in _BEST.items() if key in result.means), "")
        points = f"more than {100 * _SHORTFALL:g} points below the target"
        if result.cost[0] == math.inf:
            reason = "It is only the first: none gives regions of a finite size to rank by."
        elif not result.is_even:
            reason = f"It has {best}. But every useful method leaves a class or group {points}."
        elif name != smallest:
            reason = f"It has {best} of those that leave no class or group {points}."
            reason += f" If only the average matters, take {smallest}."
        else:
            reason = f"It has {best}, within the noise."
        if unranked := [other for other in self.results if other not in self._ranked()]:
            reason += f" Not ranked, for another level or too few samples: {'; '.join(unranked)}."
        return f"Recommended: {name}. {reason}{self._for_probabilities(result)}"

    def _for_probabilities(self, chosen: Result) -> str:
        """Sets can be as good without a calibrator, where probabilities are not."""
        losses = [
            (r.means["log_loss"], n) for n, r in self.results.items() if "log_loss" in r.means
        ]
        least, name = min(losses, default=(math.inf, ""))
        if not losses or not chosen.means.get("log_loss", 0) > _CLEARLY * least:
            return ""
        calibrator = type(self.results[name].method.calibrator).__name__
        advice = "no calibrator" if calibrator == "NoneType" else calibrator
        return (
            f" If you use the probabilities too, {advice} takes the log loss from "
            f"{chosen.means['log_loss']:.3f} to {least:.3f}."
        )

    def _table(self) -> list[list[str]]:
        keys = [k for k in _COLUMNS if any(k in result.means for result in self.results.values())]

        def cell(result: Result, key: str) -> str:
            form = ".4g" if key.startswith("interval") else ".3f"
            mean = result.means.get(key)
            if mean is None or not math.isfinite(mean):
                return "" if mean is None else str(mean)
            return f"{mean:{form}} ± {result.spreads[key]:{form.replace('4g', '2g')}}"

        rows = [[name, *(cell(r, key) for key in keys)] for name, r in self.results.items()]
        return [["method", *(_COLUMNS[key] for key in keys)], *rows]

    def _notes(self) -> list[str]:
        targets = sorted({1 - result.method.rule.alpha for result in self.results.values()})
        method = (
            f"Target {' and '.join(f'{target:g}' for target in targets)}. Means of {self.repeats} "
            f"random splits of {self.rows:,} samples into halves, one to calibrate and one to "
            "test; ± is the standard deviation between splits, or for the worst class and group "
            "the standard error."
        )
        sources: dict[str, list[str]] = {}
        for name, result in self.results.items():
            for note in result.notes:
                sources.setdefault(note, []).append(name)
        warned = [
            f"On some splits, for {'; '.join(names)}: {note}" for note, names in sources.items()
        ]
        return [method, *warned, _CAVEAT]

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in table
        ]
        advice, *notes = (textwrap.fill(text, 100) for text in (self._advice(), *self._notes()))
        return "\n\n".join(["\n".join(lines), advice, f"    {self.code}", *notes])

    def _repr_html_(self) -> str:
        header, *rows = self._table()
        lines = ["<tr>" + "".join(f"<th>{html.escape(text)}</th>" for text in header) + "</tr>"]
        for row in rows:
            cells = "".join(f"<td>{html.escape(text)}</td>" for text in row)
            lines.append(f"<tr{' class=chosen' * (row[0] == self.recommended)}>{cells}</tr>")
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._notes())
        return (
            f'{_STYLE}<div class="torchcp"><p>{html.escape(self._advice())}</p>'
            f'<pre>{html.escape(self.code)}</pre><div style="overflow-x: auto">'
            f"<table>{''.join(lines)}</table></div>{notes}</div>"
        )

    def _figures(self) -> str:
        if importlib.util.find_spec("matplotlib") is None:
            return "<p>Figures need matplotlib.</p>"
        parts = ["<h2>All methods</h2>", _image("methods", self._overview(), wide=True)]
        for name in dict.fromkeys([self.recommended, self._smallest(self._ranked())]):
            result = self.results[name]
            figures = draw_figures(result.summary, result.evaluation, self.class_names)
            parts.append(f"<h2>{html.escape(name)}, on one split</h2>")
            parts += [_image(title, figure) for title, figure in figures.items()]
        return "".join(parts)

    def _overview(self) -> "Figure":
        """Draw the table's main columns, with a line for each method."""
        from matplotlib.figure import Figure

        keys = [k for k in _COLUMNS if any(k in result.means for result in self.results.values())]
        keys = [key for key in keys if key not in ("empty_rate", "log_loss")][:5]
        size = 2.5 + 2.1 * len(keys), 1 + 0.35 * len(self.results)
        figure = Figure(figsize=size, layout="constrained")
        panels = figure.subplots(1, len(keys), sharey=True, squeeze=False)[0]
        for ax, key in zip(panels, keys, strict=True):
            for line, (name, result) in enumerate(self.results.items()):
                if math.isfinite(mean := result.means.get(key, math.nan)):
                    colour = "tab:green" if name == self.recommended else "0.35"
                    ax.errorbar(mean, line, xerr=result.spreads[key], fmt="o", color=colour)
            ax.set_title(_COLUMNS[key])
            ax.locator_params(axis="x", nbins=4)
            ax.grid(axis="y", alpha=0.3)
        names = [textwrap.shorten(name, 40, placeholder="...") for name in self.results]
        panels[0].set_yticks(range(len(names)), names, **PLAIN)
        panels[0].set_ylim(len(names) - 0.5, -0.5)
        return figure

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page, with figures of all methods and of the best.

        Args:
            path: The HTML file to write.
        """
        title = "Comparison of conformal prediction methods"
        page = (
            f'<!doctype html><html lang="en"><head><meta charset="utf-8"><title>{title}</title>'
            '<meta name="viewport" content="width=device-width"></head><body>'
            f'<div class="torchcp"><h1>{title}</h1></div>{self._repr_html_()}'
            f'<div class="torchcp">{self._figures()}</div></body></html>'
        )
        write_file(path, lambda file: file.write(page.encode()))


def _image(title: str, figure: "Figure", *, wide: bool = False) -> str:
    figure.savefig(picture := io.BytesIO(), format="png", dpi=100, metadata={"Software": None})
    data = base64.b64encode(picture.getvalue()).decode()
    return (
        f'<img{" class=wide" * wide} alt="{html.escape(title)}" src="data:image/png;base64,{data}">'
    )
