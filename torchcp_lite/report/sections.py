"""The sections of a model report's page, from the verdict down to what the calibration is."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from .._fit.evaluation import Evaluation
from .._fit.verdict import USUAL_CAUSES, Finding, Verdict
from .._inputs.samples import Samples
from ..metrics.drawing import can_draw
from ..plots.summaries import draw_figures
from .examples import example_blocks
from .measured import Measured
from .page import Banner, Block, Picture, Table, Text
from .subsets import Subsets
from .wording import percent, wording_for

_MOST_NAMED = 3
#: A check is called blunt if a mean loss of this many times alpha would pass it.
_BLUNT_FACTOR = 2.5


class Sections:
    """Writes the page, and the few sentences that stand for it in a terminal."""

    def __init__(self, measured: Measured) -> None:
        self._measured = measured
        self._pipeline = measured.pipeline
        self._metrics = measured.metrics
        self._evaluation = Evaluation(measured.pipeline, judges=True)
        self._claim = next(iter(self._evaluation.claims), None)
        is_dense = "worst" in measured.details.examples
        self._words = wording_for(self._pipeline, self._claim, is_dense=is_dense)
        self._subsets = None
        if self._claim is not None:
            self._subsets = Subsets(measured, self._claim, self._words)

    def blocks(self) -> Iterator[Block]:
        """Yield the whole page."""
        figures = self._figures()
        yield self.banner()
        cautions = self.cautions()
        if cautions:
            yield Banner("But note", cautions, "caution")
        yield from self._guarantee()
        yield from self._results(figures)
        if self._subsets is not None:
            yield from self._subsets.blocks()
        yield from self._probabilities(figures)
        if self._measured.shows_samples:
            yield from example_blocks(self._pipeline, self._measured.details.examples)
        yield Text("For engineers: what this calibration is", "h2")
        yield Text("These lines identify the model and its calibration, to find them again.")
        yield Table((), list(self._measured.facts.items()))

    def _figures(self) -> dict[str, Any]:
        summary = self._measured.summary
        # The page has tables in place of the figures by class and by group, and its own examples.
        sums = {**summary.sums, "worst_class_coverage": torch.zeros(3, 0)}
        shown = summary.shown if self._measured.shows_samples else []
        summary = replace(summary, sums=sums, groups={}, images=[], shown=shown)
        return draw_figures(summary, self._evaluation, self._pipeline.class_names)

    # The verdict

    def banner(self) -> Banner:
        """Say whether the test set agrees with the guarantee."""
        verdict = self._measured.verdict
        tested = f"{self._measured.details.n_samples:,} test samples"
        if verdict is None:
            return Banner(f"No verdict on these {tested}.", [self._why_no_verdict()], "plain")
        meaning = f"The {self._words.figure} is {self._words.meaning}."
        if verdict.shortfalls:
            return self._failure(verdict, tested, meaning)
        overall = [self._in_words(finding) for finding in verdict.overall]
        limit = self._worst_passing_figure(verdict)
        if limit is not None:
            too_few = (
                f"Even {percent(limit)} would have passed. More calibration and test samples would "
                "make the check stricter."
            )
            headline = f"The {tested} agree with the guarantee, but are too few to prove much."
            return Banner(headline, [meaning, *overall, too_few], "caution")
        if self._subsets is not None and self._subsets.cautions():
            headline = (
                f"The {tested} agree with the guarantee, but the model does worse on some of them."
            )
            return Banner(headline, [meaning, *overall], "caution")
        return Banner(f"The {tested} agree with the guarantee.", [meaning, *overall], "good")

    def _failure(self, verdict: Verdict, tested: str, meaning: str) -> Banner:
        """Give what falls short first, and then the figures that pass."""
        named = verdict.shortfalls[:_MOST_NAMED]
        sentences = [meaning, *map(self._in_words, named)]
        if len(verdict.shortfalls) > len(named):
            sentences.append(f"Another {len(verdict.shortfalls) - len(named):,} fall short too.")
        sentences += [self._in_words(whole) for whole in verdict.overall if not whole.is_short]
        sentences.append(f"Do not rely on the guarantee until the cause is found. {USUAL_CAUSES}")
        return Banner(f"The guarantee does not hold on these {tested}.", sentences, "bad")

    def _worst_passing_figure(self, verdict: Verdict) -> float | None:
        """Give the worst figure that would have passed, if it is far from the target."""
        assert self._claim is not None
        whole = verdict.overall[0]
        limit = whole.high if self._claim.is_loss else whole.low
        if self._claim.figure(limit) > _BLUNT_FACTOR * self._claim.alpha:
            return limit
        return None

    def _in_words(self, finding: Finding) -> str:
        name = self._words.figure
        claim = self._claim
        assert claim is not None
        is_loss = claim.is_loss
        if finding.metric == "box_coverage":
            name = "share of found objects within their outer box"
        where = "over all samples"
        if finding.where:
            where = f"for {finding.where}"
        elif claim.basis is not None and claim.basis.averages_groups:
            where = "as a mean over the groups"
        elif self._measured.summary.has_overlapping_cells and claim.cell_kind != "target":
            where = f"over all pairs of a sample and a {claim.cell_kind}"
        text = (
            f"The {name} {where} is {percent(finding.value)}, for a target of "
            f"{'at most' if is_loss else 'at least'} {100 * finding.target:g}%. With this many "
            f"samples, chance alone could give anything from {percent(finding.low)} to "
            f"{percent(finding.high)}"
        )
        sign = -1 if is_loss else 1
        best = finding.low if is_loss else finding.high
        if finding.is_short:
            return f"{text}, so this is no accident."
        if sign * finding.value < sign * finding.target:
            return f"{text}, so the gap to the target may be chance."
        if sign * finding.value > sign * best:
            return f"{text}. This is better, which does no harm."
        return f"{text}."

    def _why_no_verdict(self) -> str:
        if self._claim is None:
            return "This model comes with no guarantee that a test set could check."
        if self._claim.basis is not None:
            return (
                f"The guarantee is about {self._words.meaning}, and there is no such sample here."
            )
        figure = self._metrics.get(self._claim.metric, math.nan)
        measured = (
            f"The {self._words.figure} is {percent(figure)}. " if math.isfinite(figure) else ""
        )
        if self._pipeline._adapts:
            return (
                f"{measured}This method adapts in use, and promises nothing for a fixed test set."
            )
        return f"{measured}This calibration lacks the counts that tell chance from a shortfall."

    def cautions(self) -> list[str]:
        """Name what a reader must know although it breaks no guarantee."""
        verdict = self._measured.verdict
        if verdict is not None and verdict.overall[0].is_short:
            return []
        cautions = []
        if self._subsets is not None:
            cautions += self._subsets.cautions()
        if self._metrics.get("interval_width") == math.inf:
            cautions.append("Some intervals are infinitely wide, and so say nothing.")
        return cautions

    def _guarantee(self) -> Iterator[Block]:
        yield Text("What is promised", "h2")
        yield Text(self._words.result)
        guarantee = self._measured.guarantee
        if guarantee is None:
            return
        yield Text(
            "The model was tuned to its target on calibration samples: labelled samples that it "
            f"was not trained on. So its {self._words.figure} in use should be near the target, as "
            "long as new samples are like those. The promise is about an average, and not about "
            "any one sample. In exact words:"
        )
        yield Text(guarantee, "blockquote")
        if self._measured.verdict is not None:
            yield Text(
                "The calibration samples and the test samples are both random draws, so the figure "
                "is never exactly on target. A model that keeps its promise fails the check above "
                "at most 1 time in 1,000. More samples make the check stricter."
            )

    # What the results are like

    def results_in_words(self) -> list[str]:
        """Say how useful the results are: how large, how wide, or how many."""
        metrics = self._metrics
        if "detections" in metrics:
            return [
                f"It keeps {metrics['detections']:.1f} boxes for each image on average, and "
                f"{_share(metrics['precision'])} of them are right."
            ]
        if "accepted_share" in metrics:
            return [f"It accepts {percent(metrics['accepted_share'])} of the samples."]
        if "false_positive_rate" in metrics:
            return [
                f"It flags {percent(metrics['flagged_share'])} of the samples: "
                f"{_share(metrics['recall'])} of the positive ones and "
                f"{_share(metrics['false_positive_rate'])} of the negative ones. Of what it flags, "
                f"{_share(metrics['precision'])} is positive."
            ]
        if "flagged_share" in metrics:
            return [f"The masks take up {percent(metrics['flagged_share'])} of all pixels."]
        if "interval_width" in metrics:
            return [self._widths()]
        if math.isfinite(metrics.get("set_size", math.nan)):
            counts = self._measured.summary.sums["set_sizes"].numpy()
            none, one, several = (part.sum() / counts.sum() for part in np.split(counts, [1, 2]))
            noun = "label" if self._pipeline.task.multilabel else "class"
            text = (
                f"{percent(one)} of the sets have one {noun}, {percent(several)} have several, and "
                f"{percent(none)} are empty. The mean size is {metrics['set_size']:.2f}."
            )
            if none > 0 and not self._pipeline.task.multilabel:
                text += " An empty set says that no class was likely enough, and counts as a miss."
            return [text]
        return []

    def _widths(self) -> str:
        mean = self._metrics["interval_width"]
        task = self._pipeline.task
        if mean == math.inf:
            return "Their mean width is infinite."
        if task.open_ended:
            return f"The intervals have one end, which is {mean:.4g} from the truth on average."
        text = f"The intervals are {mean:.4g} wide on average, in the true values' units."
        shown = Samples.join(self._measured.summary.shown)
        is_labelled = task.labelled(shown.target).flatten()
        widths = shown.output.diff().flatten()[is_labelled].double().numpy()
        if len(widths) == 0:
            return text
        low, high = np.quantile(widths, [0.05, 0.95], method="nearest")
        truths = np.quantile(shown.target.flatten()[is_labelled].double(), [0.05, 0.95])
        text += (
            f" For scale, among the first {len(shown):,} samples, nine in ten true values are from "
            f"{truths[0]:.4g} to {truths[1]:.4g}"
        )
        if high > 1.01 * low:
            text += f", and nine in ten intervals are from {low:.3g} to {high:.3g} wide"
        return f"{text}."

    def _results(self, figures: dict[str, Any]) -> Iterator[Block]:
        sentences = self.results_in_words()
        if not sentences:
            return
        yield Text("How useful the results are", "h2")
        yield Text(
            "A poor model can keep the promise too, by playing safe. So judge whether this is "
            "precise enough for your use."
        )
        yield from map(Text, sentences)
        for name in ("set_sizes", "intervals", "risk_coverage"):
            if name in figures:
                yield Picture(name.replace("_", " "), figures[name])
        if not can_draw():
            yield Text("Figures need matplotlib.")

    def _probabilities(self, figures: dict[str, Any]) -> Iterator[Block]:
        metrics = self._metrics
        if not math.isfinite(metrics.get("ece", math.nan)):
            return
        yield Text("How far its probabilities are off", "h2")
        gap = f"{100 * metrics['ece']:.1f} percentage points"
        if self._pipeline.calibrator is not None:
            gap += f" after the calibration, and was {100 * metrics['ece_uncalibrated']:.1f} before"
        text = (
            "Of all the times that a model says 80%, it should be right in 80%. The mean gap "
            f"between what it says and what happens is {gap}. No guarantee covers this."
        )
        if "accuracy" in metrics:
            accuracy = percent(metrics["accuracy"])
            text += f" Its likeliest class is the true one in {accuracy} of its predictions."
        yield Text(text)
        if "reliability" in figures:
            yield Text(
                "The figure calls that gap ECE. The nearer a curve is to the diagonal, the better, "
                "and the band shows how far chance alone would move it."
            )
            yield Picture("reliability diagram", figures["reliability"])


def _share(value: float) -> str:
    return percent(value) if math.isfinite(value) else "an unknown share"
