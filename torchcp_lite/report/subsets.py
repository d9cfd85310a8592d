"""A model report's sections on subsets of the test samples: classes, groups and weak slices."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._fit.loss_tally import Array
from .._fit.verdict import cell_name
from .._inputs.groups import list_in_words
from .._math.chance import Cells, limits_of_each
from ..conformal.claims import Claim
from .measured import Measured
from .page import Block, Table, Text
from .slices import FEWEST_SAMPLES, LEVEL
from .wording import Wording, percent

#: A longer table shows only so many lines, the worst, and the others once it is unfolded.
_MOST_LINES = 15
_MOST_FOLDED_LINES = 2000
_MOST_NAMED = 3
_PLURALS = {"class": "classes", "label": "labels", "target": "targets", "group": "groups"}


class _Subset(NamedTuple):
    """A line of the table by class or by group."""

    name: str
    n_samples: int
    mean_loss: float
    is_short: bool


class Subsets:
    """Writes where the figure of ``claim``, the rule's main one, is worse than the target."""

    def __init__(self, measured: Measured, claim: Claim, words: Wording) -> None:
        rule = measured.pipeline.rule
        assert rule is not None
        self._measured = measured
        self._claim = claim
        self._words = words
        self._rule = rule
        self._shortfalls = [] if measured.verdict is None else measured.verdict.shortfalls
        cell_kind = claim.cell_kind or ("label" if rule.task.multilabel else "class")
        #: The lines of each table, by the kind of its subsets.
        self._tables = {cell_kind: self._by_cell(cell_kind), "group": self._by_group()}

    def cautions(self) -> list[str]:
        """Name the weaknesses that a reader must know although they break no guarantee."""
        cautions = []
        weak_slices = self._measured.weak_slices
        if weak_slices:
            for weak in weak_slices[:_MOST_NAMED]:
                figure = f"{self._words.figure} is {self._figure(1 - weak.coverage)}"
                cautions.append(f"Where {weak.description}, the {figure}: worse than elsewhere.")
            cautions.append(self._advice_on_slices())
        for kind, subsets in self._tables.items():
            short = [f"“{s.name}” ({self._figure(s.mean_loss)})" for s in subsets if s.is_short]
            if short and not self._has_own_guarantee(kind):
                cautions.append(
                    f"The guarantee is only for all {_PLURALS[kind]} together. These "
                    f"{_PLURALS[kind]} fall short of its target: "
                    f"{list_in_words(short, most=_MOST_NAMED)}."
                )
        return cautions

    def blocks(self) -> Iterator[Block]:
        """Yield the tables and the weak slices."""
        for kind, subsets in self._tables.items():
            if subsets:
                yield from self._section(kind, subsets)
        if self._measured.column_names:
            yield from self._weak_slices()

    def _figure(self, mean_loss: float) -> str:
        return percent(self._claim.figure(mean_loss))

    def _has_own_guarantee(self, kind: str) -> bool:
        basis = self._claim.basis
        if basis is None:
            return False
        if kind == "group":
            return bool(basis.groups) and not basis.averages_groups
        return self._claim.cell_kind is not None

    # By class and by group

    def _by_cell(self, kind: str) -> list[_Subset]:
        tally = self._measured.details.by_class
        if tally is None or (kind == "label" and len(tally.keys) == 1):
            return []
        cells = tally.cells.tolist()
        names = [cell_name(kind, cell, self._measured.pipeline.class_names) for cell in cells]
        short = {finding.cell for finding in self._shortfalls}
        return self._lines(kind, names, tally.totals, tally.counts, [c in short for c in cells])

    def _by_group(self) -> list[_Subset]:
        by_group = self._measured.summary.group_losses
        if not by_group:
            return []
        totals, counts = np.stack(list(by_group.values()), axis=1)
        short = {finding.group for finding in self._shortfalls}
        is_short = [group in short for group in by_group]
        return self._lines("group", list(map(str, by_group)), totals, counts, is_short)

    def _lines(
        self, kind: str, names: list[str], totals: Array, counts: Array, is_short: Sequence[bool]
    ) -> list[_Subset]:
        """List classes or groups, the worst first. ``is_short`` is the verdict on each."""
        if not names:
            return []
        if not self._has_own_guarantee(kind):  # then the verdict says nothing of them
            cells = Cells(counts, np.zeros_like(counts), np.zeros_like(counts))
            _, most = limits_of_each(cells, self._usual_loss(), LEVEL / len(names))
            is_short = (np.floor(totals) > most).tolist()
        lines = map(_Subset, names, map(int, counts), totals / counts, is_short)
        return sorted(lines, key=lambda one: (not one.is_short, -one.mean_loss, -one.n_samples))

    def _usual_loss(self) -> float:
        """Give alpha, or the mean loss of all samples if that is higher and chance explains it."""
        verdict = self._measured.verdict
        if verdict is None or verdict.overall[0].is_short:
            return self._claim.alpha
        mean_loss = self._claim.figure(verdict.overall[0].value)  # the map is its own inverse
        return float(np.clip(mean_loss, self._claim.alpha, 1 - 1e-9))

    def _section(self, kind: str, subsets: list[_Subset]) -> Iterator[Block]:
        yield Text(f"By {kind}", "h2")
        promise = f"The guarantee is not for each {kind}, so some may fall short."
        if self._has_own_guarantee(kind):
            promise = f"The guarantee is for each {kind} separately."
        finding = "None is short of the target by more than chance explains."
        if any(one.is_short for one in subsets):
            finding = "Those that are short of the target by more than chance explains are marked."
        yield Text(
            f"{promise} {finding} With few samples, a figure can be far off by chance, and is then "
            "not marked."
        )
        rest = subsets[_MOST_LINES : _MOST_LINES + _MOST_FOLDED_LINES]
        if rest:
            yield Text(f"These are the worst {_MOST_LINES} of {len(subsets):,}.")
        yield self._table(kind, subsets[:_MOST_LINES])
        if rest:
            yield self._table(kind, rest)._replace(folded_as=f"The next {len(rest):,}")

    def _table(self, kind: str, subsets: list[_Subset]) -> Table:
        lines = []
        for one in subsets:
            mark = "short" if one.is_short else ""
            lines.append([one.name, f"{one.n_samples:,}", self._figure(one.mean_loss), mark])
        tones = ["bad" if one.is_short else "" for one in subsets]
        return Table([kind, "samples", self._words.figure, ""], lines, tones)

    # Weak slices

    def _weak_slices(self) -> Iterator[Block]:
        measured = self._measured
        yield Text("Where it is weaker", "h2")
        searched = (
            f"The samples were searched by {list_in_words(list(map(str, measured.column_names)))}, "
            f"for any kind of sample, of which there are {FEWEST_SAMPLES} or more, with a worse "
            f"{self._words.figure} than the others."
        )
        if measured.unsearchable_names:
            searched += (
                f" In {list_in_words(list(map(str, measured.unsearchable_names)))}, no value has "
                "that many samples, so nothing could be found there."
            )
        if not measured.weak_slices:
            yield Text(f"{searched} None stands out by more than chance explains.")
            return
        yield Text(
            f"{searched} The p-value is how often such a search would find as clear a difference "
            "by chance. What a search has found tends to look a little worse than it is."
        )
        lines = [
            [w.description, f"{w.n_samples:,}", self._figure(1 - w.coverage), f"{w.p_value:.3f}"]
            for w in measured.weak_slices[:_MOST_FOLDED_LINES]
        ]
        yield Table(["where", "samples", self._words.figure, "p-value"], lines)
        yield Text(self._advice_on_slices())

    def _advice_on_slices(self) -> str:
        columns = dict.fromkeys(str(weak.column) for weak in self._measured.weak_slices)
        if self._has_own_guarantee("group"):
            return (
                "To get the guarantee there too, an engineer can calibrate by that group. If it is "
                "one of the present groups, it needs more calibration samples."
            )
        how = "give each sample's group, both in calibration and in use (the argument groups=)"
        if self._claim.basis is not None and self._claim.basis.averages_groups:
            how += ", without scale_by_group"
        if not self._rule._accepts_groups:
            how = "fit a calibration of its own for each group"
        return (
            "To get the guarantee there too, an engineer can "
            f"form groups by {list_in_words(list(columns), most=_MOST_NAMED)}, and {how}."
        )
