"""Noticing that new rows are no longer like the calibration rows."""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._errors import warn
from ..._inputs.arguments import check_integer, check_rate
from ..._inputs.class_names import from_names, holds_names, require_names
from ..._inputs.samples import Samples
from ..._inputs.values import all_finite, check_not_empty, check_sample_axis
from ..._math.draws import keyed_uniforms, sample_uniforms, stage_start
from ..._storage.fitted_module import FittedModule
from ..._tasks.candidates import classification
from ..._torch.tensors import ArrayLike, as_float
from . import martingale
from .martingale import BETS, CELLS, POINTS
from .statistics import OutputSpec
from .ties import running_digests, statistic_tolerance

_PILOT_SHARE = 0.2
_MOST_PILOT_ROWS = 1000  # more would lie so close that the room for ties joins their cells
_FEW_ROWS = 50
_CHUNK_ROWS = 1 << 14
_MOST_LOG = 700  # its exponential is still finite
_STREAMS = ("unlabelled", "labelled")


class DriftMonitor(FittedModule):
    """A drift detector for a model's outputs, by conformal test martingales.

    While the calibration samples and the new ones are exchangeable, the chance that it ever raises
    an alarm is at most ``false_alarm_rate``, however long it runs and however often it is read. Of
    a classifier it watches the confidence, the size of the logits and the predicted class, of a
    regressor the outputs, and with labels also how the truth stands to them. Its memory is fixed.

    Args:
        false_alarm_rate: The chance of any alarm without a change.
        seed: For breaking ties, and for choosing the samples (a fifth, up to 1,000) that set its
            resolution.

    Example:
        >>> outputs = torch.randn(2000, generator=torch.Generator().manual_seed(0))
        >>> monitor = DriftMonitor().fit(outputs[:1000])
        >>> monitor.update(outputs[1000:]).alarm, monitor.update(outputs[:200] + 2).alarm
        (False, True)
    """

    _adapts = True
    #: For each statistic, the edges of its cells and the calibration rows in each. Then for both
    #: streams, the same with their own rows, and the log of each bet's capital.
    edges: Tensor
    calibration_counts: Tensor
    counts: Tensor
    capital: Tensor
    #: The most log evidence of each stream and statistic, in each stretch of rows.
    peaks: Tensor

    def __init__(self, false_alarm_rate: float = 0.01, *, seed: int = 0) -> None:
        super().__init__()
        self.false_alarm_rate = check_rate(false_alarm_rate, "false_alarm_rate")
        self.seed = check_integer(seed, "seed")

    @property
    def evidence(self) -> float:
        """The most that there has been against "no change": 1 / this is a p-value at any time."""
        self._require_fit()
        return math.exp(min(self.fit_metadata["log_evidence"], _MOST_LOG))

    @property
    def alarm(self) -> bool:
        """Whether the evidence has reached 1 / ``false_alarm_rate``. It stays until a reset."""
        return self.reason is not None

    @property
    def reason(self) -> str | None:
        """What raised the alarm and when, in words; None before one."""
        self._require_fit()
        reason: str | None = self.fit_metadata["reason"]
        return reason

    @property
    def history(self) -> dict[str, tuple[Tensor, Tensor]]:
        """For each statistic, the evidence at up to 256 points of the stream."""
        self._require_fit()
        now = self._shallow_copy()
        fit, peaks = now.fit_metadata, now.peaks.cpu()
        found = {}
        for stream, seen in enumerate(fit["seen"]):
            rows = torch.arange(0, seen, step := martingale.stretch(seen)).add(step).clamp(max=seen)
            for place, name in enumerate(fit["names"][stream]):
                evidence = peaks[stream, place, : len(rows)].clamp(max=_MOST_LOG).exp()
                found[f"{name}, {_STREAMS[stream]} samples"] = rows, evidence
        return found

    def extra_repr(self) -> str:
        state = f"; {self.reason or 'no alarm'}" if self.fitted else ""
        return super().extra_repr() + state

    def fit(self, output: ArrayLike, target: ArrayLike | None = None) -> "DriftMonitor":
        """Learn what is usual, from the outputs of samples that the model has never learnt from.

        Args:
            output: Logits or a regressor's predictions, on the calibration set.
            target: Their truths. They are needed unless the outputs are a classifier's logits or
                single numbers.
        """
        values, truth = _read(output, target)
        spec = OutputSpec.guess(values, truth)
        return self._fit_statistics(spec, statistics_of(spec, values, truth), truth is not None)

    def _join_pipeline(self, class_names: list[str] | None) -> None:
        """After a pipeline has fitted it, keep that pipeline's class names and mark the fit."""
        mark = zlib.crc32(self.calibration_counts.cpu().numpy().tobytes())
        mark = zlib.crc32(self.edges.cpu().numpy().tobytes(), mark)
        self.fit_metadata = {**self.fit_metadata, "class_names": class_names, "mark": mark}

    @property
    def _mark(self) -> int | None:
        """What tells one pipeline's fit from another's. It is the same in every process and run."""
        mark: int | None = self.fit_metadata.get("mark")
        return mark

    def _fit_statistics(
        self, spec: OutputSpec, statistics: Mapping[str, Tensor], labelled: bool
    ) -> "DriftMonitor":
        """:meth:`fit`, from what :func:`statistics_of` gave."""
        columns = [column.cpu().numpy() for column in statistics.values()]
        check_not_empty(rows := len(columns[0]))
        if rows < _FEW_ROWS:
            warn(
                f"DriftMonitor got {rows} samples, and will miss most changes. Give it a few "
                "hundred."
            )
        order = sample_uniforms(self.seed, "drift", torch.arange(rows)).argsort().numpy()
        pilot, rest = np.split(order, [min(max(1, int(_PILOT_SHARE * rows)), _MOST_PILOT_ROWS)])
        edges = [
            martingale.cell_edges(c[pilot], statistic_tolerance(c[pilot], spec)) for c in columns
        ]
        cells = [np.searchsorted(e, column[rest]) for e, column in zip(edges, columns, strict=True)]
        if not labelled:  # labelled rows can still be compared with each other
            edges, cells = [*edges, martingale.edges_around_zero()], [*cells, cells[0][:0]]

        def start(draft: DriftMonitor) -> None:
            counts = np.stack([np.bincount(c, minlength=CELLS) for c in cells])
            draft._keep(edges=np.stack(edges), calibration_counts=counts)
            draft.fit_metadata = {"watched": list(spec), "guessed_without_labels": not labelled}
            digests = running_digests(self.seed, np.concatenate(cells)[None], 0, [0])
            draft.fit_metadata["digest"] = int(digests[0, -1]) if digests.size else 0
            draft._start_run()

        return self._change_at_once(start)

    def reset(self) -> "DriftMonitor":
        """Forget the alarm and the samples since ``fit``. A new run may raise a false one again."""
        self._require_fit()
        return self._change_at_once(DriftMonitor._start_run)

    def _start_run(self) -> None:
        counts = self.calibration_counts.cpu().numpy()
        self._keep(
            counts=np.stack([counts] * 2),
            capital=np.full((2, len(counts), len(BETS)), -np.inf),
            peaks=np.full((2, len(counts), POINTS), -np.inf),
        )
        self.fit_metadata |= {
            "seen": [0, 0],
            "names": [[], []],
            "digests": [[self.fit_metadata.get("digest", 0)] * len(counts)] * 2,
            "log_evidence": 0.0,
            "reason": None,
        }

    def update(self, output: ArrayLike, target: ArrayLike | None = None) -> "DriftMonitor":
        """Watch more samples, in the order in which they came.

        Samples with and without labels are two streams, so a sample can be given when it is
        predicted and again when its label comes. Within a stream, give each sample once. A sample
        whose output is NaN is skipped.

        Args:
            output: New outputs, or a wrapper's result for them.
            target: Their truths, if they are known.
        """
        self._require_fit()
        spec, names = (
            OutputSpec(*self.fit_metadata["watched"]),
            self.fit_metadata.get("class_names"),
        )
        if not spec.regression and holds_names(target, names):
            names = require_names(names, target)
            target = from_names(
                target, names, spec.multilabel and len(names) == (spec.shape or [1])[0]
            )
        values, truth = _read(output, target)
        if truth is not None and not spec.regression:
            truth = classification(spec.multilabel).indices(values, truth)
        spec = self._spec_of(values, truth)
        if not all_finite(values):
            kept = ~spec.undefined(values)
            values, truth = values[kept], None if truth is None else truth[kept]
        if len(values):
            self._update_statistics(statistics_of(spec, values, truth), truth is not None)
        return self

    def _spec_of(self, output: Tensor, target: Tensor | None) -> OutputSpec:
        spec = OutputSpec(*self.fit_metadata["watched"])
        shape = OutputSpec.of(output, bool(spec.regression), False, None).shape
        if (shape or [1]) != (spec.shape or [1]):
            raise ValueError(
                f"The output has shape {tuple(output.shape)}, but fit saw samples of shape "
                f"{tuple(spec.shape)}. One sample is shaped (1, K); else fit again."
            )
        if target is not None and self.fit_metadata["guessed_without_labels"]:
            if output.shape[1:].numel() > 1 and OutputSpec.guess(output, target)[:2] != (
                False,
                False,
            ):
                raise ValueError(
                    "This DriftMonitor was fitted without targets, and took the outputs for the "
                    "logits of classes. For other targets, give them to fit too."
                )
            return spec._replace(regression=None if output.shape[1:].numel() == 1 else False)
        return spec

    def _update_statistics(self, statistics: Mapping[str, Tensor], labelled: bool) -> None:
        """:meth:`update`, from what :func:`statistics_of` gave."""
        columns = {name: column.cpu().numpy() for name, column in statistics.items()}

        def advance(draft: DriftMonitor) -> None:
            for start in range(0, len(next(iter(columns.values()))), _CHUNK_ROWS):
                draft._advance(
                    {k: v[start : start + _CHUNK_ROWS] for k, v in columns.items()}, int(labelled)
                )

        self._change_at_once(advance)

    def _advance(self, columns: dict[str, Any], stream: int) -> None:
        fit, edges = dict(self.fit_metadata), self.edges.cpu().numpy()
        counts, capital, peaks = (
            kept.cpu().numpy().copy() for kept in (self.counts, self.capital, self.peaks)
        )
        names, used = list(columns), slice(len(columns))
        cells = np.array([e.searchsorted(v) for e, v in zip(edges, columns.values(), strict=False)])
        seen = fit["seen"][stream]

        digests = [list(each) for each in fit.get("digests", [[0] * len(edges)] * 2)]
        so_far = running_digests(self.seed, cells, seen, digests[stream][used])
        digests[stream][used] = so_far[:, -1].tolist()
        starts = [[stage_start(self.seed, f"drift {stream} {k}")] for k in range(len(names))]
        draws = keyed_uniforms(np.array(starts), so_far)

        returns = martingale.log_returns(martingale.p_values(counts[stream, used], cells, draws))
        path = martingale.log_capital(capital[stream, used], returns, seen)
        # Each statistic of each stream is a martingale of its own, with an equal part of the rate.
        evidence = martingale.log_martingale(path, seen) - math.log(2 * len(edges) - 1)
        capital[stream, used] = path[:, -1]
        peaks[stream, used] = martingale.with_peaks(peaks[stream, used], seen, evidence)

        most, enough = float(evidence.max()), -math.log(self.false_alarm_rate)
        fit["log_evidence"] = max(fit["log_evidence"], most)
        if most >= enough and fit["reason"] is None:
            sample, change = _first_alarm(names, evidence >= enough, path)
            fit["reason"] = f"After {seen + sample + 1:,} {_STREAMS[stream]} samples, {change}."
        fit["seen"], fit["names"] = list(fit["seen"]), list(fit["names"])
        fit["seen"][stream] += cells.shape[1]
        fit["names"][stream] = names
        self._keep(counts=counts, capital=capital, peaks=peaks)
        self.fit_metadata = {**fit, "digests": digests}

    def _keep(self, **arrays: Any) -> None:
        self.store(
            **{name: torch.from_numpy(array).to(self._device) for name, array in arrays.items()}
        )

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        count = len(self.edges)
        return {
            "counts": (2, count, CELLS),
            "capital": (2, count, len(BETS)),
            "peaks": (2, count, POINTS),
        }


def statistics_of(spec: OutputSpec, output: Tensor, target: Tensor | None) -> dict[str, Tensor]:
    """The statistics of the outputs, then that of the targets."""
    output = as_float(output, "output")
    return spec.of_outputs(output) | ({} if target is None else spec.of_targets(output, target))


def _read(output: ArrayLike, target: ArrayLike | None) -> tuple[Tensor, Tensor | None]:
    if isinstance(output, Mapping):
        output = output.get("logits", output.get("prediction"))
    values = as_float(output, "output").detach()
    check_sample_axis(values, "output")
    return values, None if target is None else Samples.read(values, target).target


def _first_alarm(names: list[str], reached: Any, path: Any) -> tuple[int, str]:
    """Give the first sample at which a statistic's evidence was enough, and say what changed."""
    sample = int(reached.any(axis=0).argmax())
    name, place = min((name, k) for k, name in enumerate(names) if reached[k, sample])
    if name == "the predicted class":
        return sample, f"{name} has changed in frequency"
    return sample, f"{name} is {BETS[path[place, sample].argmax()]} than before"
