"""Noticing that new samples are no longer like the calibration samples.

Each sample is reduced to a few numbers, its *statistics* (``statistics.py``). A statistic's range
is cut into *cells*, as for a histogram, and only the count in each cell is kept. From the counts
each new sample gets a p-value, on which several *bets* stake their *capital* (``martingale.py``).
A bet's capital grows if the samples have changed, and that is the *evidence* for an alarm.

Samples without and with labels form two *streams*. A *run* lasts from ``fit`` or ``reset`` to the
next of them.
"""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..._errors import warn
from ..._inputs.arguments import check_integer, check_rate
from ..._inputs.class_names import from_names, holds_names, require_names
from ..._inputs.samples import Samples
from ..._inputs.values import check_not_empty, check_sample_axis, needs_no_closer_look
from ..._math.draws import sample_uniforms
from ..._storage.fitted_module import FitMetadata, FittedModule
from ..._tasks.candidates import classification
from ..._torch.tensors import ArrayLike, as_float
from . import martingale
from .martingale import BETS, CELLS, POINTS, Array
from .statistics import OutputSpec, fixed_sample_shape
from .ties import running_digests, statistic_tolerance, tie_breaking_draws

_Item = TypeVar("_Item")

#: The share of the calibration samples, called the pilot, that sets the cells and is not tested.
_PILOT_SHARE = 0.2
#: More pilot samples would lie so close together that the tolerance for ties joins their cells.
_MOST_PILOT_SAMPLES = 1000
#: A fit on fewer samples warns.
_FEW_SAMPLES = 50
_SAMPLES_AT_ONCE = 1 << 14
#: The exponential of this is still finite.
_MOST_LOG_EVIDENCE = 700
#: Samples without and with labels are watched apart. A stream is known by its index here.
_STREAMS = ("unlabelled", "labelled")


class DriftMetadata(FitMetadata, total=False):
    """The plain values of a :class:`DriftMonitor`'s fit, and of its run since the last reset."""

    #: The fields of the ``OutputSpec`` of the calibration outputs.
    watched: list[Any]
    #: Whether the fit had no targets, and so took the outputs for logits.
    guessed_without_labels: bool
    #: A digest of the calibration samples' cells. Every run starts its ``digests`` from this one.
    digest: int
    #: The class names of the pipeline that fitted it, if one did.
    class_names: list[str] | None
    #: A checksum of the fit that a pipeline made. By it the pipeline notices a later fit.
    mark: int

    #: For each stream, how many samples it has had.
    seen: list[int]
    #: For each stream, the names of its statistics; empty until it has had a sample.
    names: list[list[str]]
    #: For each stream and statistic, a digest of its cells so far, by which ties are broken.
    digests: list[list[int]]
    #: The highest log evidence that any statistic of any stream has had.
    log_evidence: float
    #: What raised the alarm and when, in words; None before one.
    reason: str | None


class DriftMonitor(FittedModule):
    """Watch a model's outputs, and raise an alarm if their distribution changes.

    If new samples are exchangeable with the calibration samples, the chance that it ever raises an
    alarm is at most ``false_alarm_rate``, however long it runs and however often you look. The
    method is called a conformal test martingale, and uses constant memory.

    For a classifier, it watches the confidence, the predicted class, and the size of the logits
    (their log-sum-exp). For a regressor, it watches the predictions. Given labels, it also watches
    the probability of the true class, or a regressor's residual.

    Args:
        false_alarm_rate: The allowed chance of ever raising an alarm if nothing changes.
        seed: The seed for the monitor's random choices, such as how to rank two equal values.

    Example:
        >>> outputs = torch.randn(2000, generator=torch.Generator().manual_seed(0))
        >>> monitor = DriftMonitor().fit(outputs[:1000])
        >>> monitor.update(outputs[1000:]).alarm, monitor.update(outputs[:200] + 2).alarm
        (False, True)

    References:
        Vovk, Nouretdinov and Gammerman (2003). Testing Exchangeability On-Line.
    """

    fit_metadata: DriftMetadata
    _adapts = True
    #: ``(statistics, CELLS - 1)``: the edges of the cells. The last statistic is that of the
    #: targets, which the unlabelled stream leaves unused.
    edges: Tensor
    #: ``(statistics, CELLS)``: how many calibration samples lie in each cell, without the pilot.
    calibration_counts: Tensor
    #: ``(streams, statistics, CELLS)``: the same, with the stream's own samples added.
    counts: Tensor
    #: ``(streams, statistics, bets)``: the log of each bet's capital.
    capital: Tensor
    #: ``(streams, statistics, POINTS)``: the highest log evidence in each stretch of samples,
    #: which only ``history`` reads.
    peaks: Tensor

    def __init__(self, false_alarm_rate: float = 0.01, *, seed: int = 0) -> None:
        super().__init__()
        self.false_alarm_rate = check_rate(false_alarm_rate, "false_alarm_rate")
        self.seed = check_integer(seed, "seed")

    @property
    def evidence(self) -> float:
        """How strongly the samples so far point to a change, at the strongest moment.

        It starts at 1. Without a change, the chance that it ever reaches a value v is at most 1 /
        v.
        """
        self._require_fit()
        return math.exp(min(self.fit_metadata["log_evidence"], _MOST_LOG_EVIDENCE))

    @property
    def alarm(self) -> bool:
        """Whether ``evidence`` has reached 1 / ``false_alarm_rate``. It stays on until a reset."""
        return self.reason is not None

    @property
    def reason(self) -> str | None:
        """A sentence that says what raised the alarm and when, or None if there is no alarm."""
        self._require_fit()
        return self.fit_metadata["reason"]

    @property
    def history(self) -> dict[str, tuple[Tensor, Tensor]]:
        """The evidence over time, as ``plot_drift`` draws it.

        Each key names a watched value, such as the confidence. It maps to two tensors of up to 256
        entries: the number of samples seen, and the evidence at that point.
        """
        self._require_fit()
        now = self._shallow_copy()  # another thread may be updating it
        peaks = now.peaks.cpu()
        history = {}
        for stream, n_seen in enumerate(now.fit_metadata["seen"]):
            stretch = martingale.samples_per_point(n_seen)
            # How many samples the stream has had at the end of each stretch.
            times = torch.arange(0, n_seen, stretch).add(stretch).clamp(max=n_seen)
            for index, name in enumerate(now.fit_metadata["names"][stream]):
                log_evidence = peaks[stream, index, : len(times)].clamp(max=_MOST_LOG_EVIDENCE)
                history[f"{name}, {_STREAMS[stream]} samples"] = times, log_evidence.exp()
        return history

    def extra_repr(self) -> str:
        if not self.fitted:
            return super().extra_repr()
        return f"{super().extra_repr()}; {self.reason or 'no alarm'}"

    def fit(self, output: ArrayLike, target: ArrayLike | None = None) -> "DriftMonitor":
        """Learn the usual distribution, from the outputs on the calibration set.

        Args:
            output: Logits or a regressor's predictions, on the calibration set.
            target: The true labels or values. Without them, ``(N, K)`` outputs are taken for a
                classifier's logits. So pass them for a regressor with several outputs, or a
                multi-label model.
        """
        values, truth = _read_samples(output, target)
        spec = OutputSpec.guess(values, truth)
        statistics = statistics_of(spec, values, truth)
        return self._fit_statistics(spec, statistics, labelled=truth is not None)

    def _fit_statistics(
        self, spec: OutputSpec, statistics: Mapping[str, Tensor], labelled: bool
    ) -> "DriftMonitor":
        """Do what :meth:`fit` does, from what :func:`statistics_of` gave."""
        columns = [column.cpu().numpy() for column in statistics.values()]
        pilot, tested = self._split_off_pilot(len(columns[0]))
        edges = []
        cells = []
        for column in columns:
            tolerance = statistic_tolerance(column[pilot], spec)
            column_edges = martingale.cell_edges(column[pilot], tolerance)
            edges.append(column_edges)
            cells.append(np.searchsorted(column_edges, column[tested]))
        if not labelled:
            # The targets' statistic gets fixed edges and no counts. Labelled samples that come
            # later can then still be compared with each other.
            edges.append(martingale.edges_around_zero())
            cells.append(np.zeros(0, dtype=np.intp))

        counts = np.stack([np.bincount(column_cells, minlength=CELLS) for column_cells in cells])
        all_cells = np.concatenate(cells)
        digest = 0
        if len(all_cells) > 0:  # digest them as one statistic's, and take the value after the last
            digest = int(running_digests(self.seed, all_cells[None], n_seen=0, earlier=[0])[0, -1])

        def start(draft: DriftMonitor) -> None:
            draft._store_arrays(edges=np.stack(edges), calibration_counts=counts)
            draft.fit_metadata = {
                "watched": list(spec),
                "guessed_without_labels": not labelled,
                "digest": digest,
            }
            draft._start_run()

        return self._change_at_once(start)

    def _split_off_pilot(self, n_samples: int) -> tuple[Array, Array]:
        """Give the indices of the calibration samples that set the cells, and of the others."""
        check_not_empty(n_samples)
        if n_samples < _FEW_SAMPLES:
            warn(
                f"DriftMonitor got {n_samples} samples, and will miss most changes. Give it a few "
                "hundred."
            )
        order = sample_uniforms(self.seed, "drift", torch.arange(n_samples)).argsort().numpy()
        n_pilot = min(max(1, int(_PILOT_SHARE * n_samples)), _MOST_PILOT_SAMPLES)
        return order[:n_pilot], order[n_pilot:]

    def _join_pipeline(self, class_names: list[str] | None) -> None:
        """Keep the class names of the pipeline that has fitted this monitor, and set the mark."""
        mark = zlib.crc32(self.calibration_counts.cpu().numpy().tobytes())
        mark = zlib.crc32(self.edges.cpu().numpy().tobytes(), mark)
        self.fit_metadata = {**self.fit_metadata, "class_names": class_names, "mark": mark}

    @property
    def _mark(self) -> int | None:
        """The checksum that tells one pipeline's fit from another's, or None without a pipeline.

        It is the same in every process, and does not change with updates or resets.
        """
        return self.fit_metadata.get("mark")

    def reset(self) -> "DriftMonitor":
        """Clear the alarm, and forget the samples since ``fit``.

        Each reset brings a new chance of a false alarm, of up to ``false_alarm_rate``.
        """
        self._require_fit()
        return self._change_at_once(DriftMonitor._start_run)

    def _start_run(self) -> None:
        """Set both streams to where they stand before their first sample."""
        counts = self.calibration_counts.cpu().numpy()
        n_streams = len(_STREAMS)
        n_statistics = len(counts)
        self._store_arrays(
            counts=np.stack([counts] * n_streams),
            # No capital is at stake yet, and log 0 is -inf. It joins sample by sample.
            capital=np.full((n_streams, n_statistics, len(BETS)), -np.inf),
            peaks=np.full((n_streams, n_statistics, POINTS), -np.inf),
        )
        digest = self.fit_metadata.get("digest", 0)  # older fits have none
        self.fit_metadata = {
            **self.fit_metadata,
            "seen": [0, 0],
            "names": [[], []],
            "digests": [[digest] * n_statistics] * n_streams,
            "log_evidence": 0.0,
            "reason": None,
        }

    def update(self, output: ArrayLike, target: ArrayLike | None = None) -> "DriftMonitor":
        """Add new samples, in the order in which they arrived.

        Samples with and without labels are tracked separately. So you can add each sample once when
        you predict it, and once more when its label arrives. A sample whose output is NaN is
        skipped.

        Args:
            output: New outputs, or a wrapper's result for them.
            target: Their true labels or values, if known.
        """
        self._require_fit()
        spec = OutputSpec(*self.fit_metadata["watched"])
        if not spec.regression:
            target = self._labels_from_names(spec, target)
        values, truth = _read_samples(output, target)
        if truth is not None and not spec.regression:
            truth = classification(spec.multilabel).indices(values, truth)
        _check_same_shape(spec, values)
        if truth is not None and self.fit_metadata["guessed_without_labels"]:
            spec = _spec_with_labels(spec, values, truth)

        if not needs_no_closer_look(values):
            is_defined = ~spec.undefined_samples(values)
            values = values[is_defined]
            if truth is not None:
                truth = truth[is_defined]
        if len(values) > 0:
            self._update_statistics(statistics_of(spec, values, truth), labelled=truth is not None)
        return self

    def _labels_from_names(self, spec: OutputSpec, target: ArrayLike | None) -> ArrayLike | None:
        """Turn class names into labels. Any other target stays as it is."""
        names = self.fit_metadata.get("class_names")
        if not holds_names(target, names):
            return target
        names = require_names(names, target)
        n_logits = spec.shape[0] if spec.shape else 1
        return from_names(target, names, multilabel=spec.multilabel and len(names) == n_logits)

    def _update_statistics(self, statistics: Mapping[str, Tensor], labelled: bool) -> None:
        """Do what :meth:`update` does, from what :func:`statistics_of` gave."""
        stream = int(labelled)  # the index in _STREAMS
        names = list(statistics)
        columns = [column.cpu().numpy() for column in statistics.values()]

        def advance(draft: DriftMonitor) -> None:
            for start in range(0, len(columns[0]), _SAMPLES_AT_ONCE):
                chunk = [column[start : start + _SAMPLES_AT_ONCE] for column in columns]
                draft._advance(stream, names, chunk)

        self._change_at_once(advance)

    def _advance(self, stream: int, names: list[str], columns: list[Array]) -> None:
        """Bet on a stream's next samples. ``columns`` holds their values of each named statistic.

        It runs on the shallow copy of ``_change_at_once``, which shares its buffers and the lists
        in its metadata with the monitor in use. So it replaces those, and never writes to them.
        """
        edges = self.edges.cpu().numpy()
        counts = self.counts.cpu().numpy().copy()
        capital = self.capital.cpu().numpy().copy()
        peaks = self.peaks.cpu().numpy().copy()
        n_seen = self.fit_metadata["seen"][stream]
        used = slice(len(names))  # the unlabelled stream lacks the last statistic

        cells = np.array([edges[k].searchsorted(column) for k, column in enumerate(columns)])
        draws = self._advance_draws(stream, cells)
        p_values = martingale.p_values(counts[stream, used], cells, draws)
        returns = martingale.log_returns(p_values)
        capital_path = martingale.log_capital(capital[stream, used], returns, n_seen)
        # Each statistic of each stream is a martingale of its own, with an equal share of the false
        # alarm rate. There are two streams, and one of them lacks a statistic.
        n_martingales = 2 * len(edges) - 1
        log_evidence = martingale.log_martingale(capital_path, n_seen) - math.log(n_martingales)

        capital[stream, used] = capital_path[:, -1]
        peaks[stream, used] = martingale.updated_peaks(peaks[stream, used], n_seen, log_evidence)
        self._store_arrays(counts=counts, capital=capital, peaks=peaks)

        highest = float(log_evidence.max())
        enough = -math.log(self.false_alarm_rate)
        reason = self.fit_metadata["reason"]
        if reason is None and highest >= enough:
            sample, change = _first_alarm(names, log_evidence >= enough, capital_path)
            reason = f"After {n_seen + sample + 1:,} {_STREAMS[stream]} samples, {change}."
        self.fit_metadata = {
            **self.fit_metadata,
            "seen": _with_item(self.fit_metadata["seen"], stream, n_seen + cells.shape[1]),
            "names": _with_item(self.fit_metadata["names"], stream, names),
            "log_evidence": max(self.fit_metadata["log_evidence"], highest),
            "reason": reason,
        }

    def _advance_draws(self, stream: int, cells: Array) -> Array:
        """Add ``(statistics, samples)`` cells to a stream's digests, and give a draw for each."""
        digests = self.fit_metadata.get("digests")
        if digests is None:  # older fits have none
            digests = [[0] * len(self.edges)] * len(_STREAMS)
        n_seen = self.fit_metadata["seen"][stream]
        n_used = len(cells)
        running = running_digests(self.seed, cells, n_seen, digests[stream][:n_used])
        latest = running[:, -1].tolist() + digests[stream][n_used:]
        self.fit_metadata["digests"] = _with_item(digests, stream, latest)
        return tie_breaking_draws(self.seed, stream, running)

    def _store_arrays(self, **arrays: Array) -> None:
        tensors = {name: torch.from_numpy(array).to(self._device) for name, array in arrays.items()}
        self.store(**tensors)

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        n_streams = len(_STREAMS)
        n_statistics = len(self.edges)
        return {
            "counts": (n_streams, n_statistics, CELLS),
            "capital": (n_streams, n_statistics, len(BETS)),
            "peaks": (n_streams, n_statistics, POINTS),
        }


def statistics_of(spec: OutputSpec, output: Tensor, target: Tensor | None) -> dict[str, Tensor]:
    """Give the ``(N,)`` statistics of the outputs by name, and last that of the targets, if any."""
    output = as_float(output, "output")
    statistics = spec.output_statistics(output)
    if target is None:
        return statistics
    return statistics | spec.target_statistic(output, target)


def _read_samples(output: ArrayLike, target: ArrayLike | None) -> tuple[Tensor, Tensor | None]:
    """Give the outputs and the targets as tensors. ``output`` may be a wrapper's result."""
    if isinstance(output, Mapping):
        output = output.get("logits", output.get("prediction"))
    values = as_float(output, "output").detach()
    check_sample_axis(values, "output")
    if target is None:
        return values, None
    return values, Samples.read(values, target).target


def _check_same_shape(spec: OutputSpec, output: Tensor) -> None:
    shape = fixed_sample_shape(output, bool(spec.regression))
    are_single_outputs = shape in ([], [1]) and spec.shape in ([], [1])
    if shape != spec.shape and not are_single_outputs:
        raise ValueError(
            f"The output has shape {tuple(output.shape)}, but fit saw samples of shape "
            f"{tuple(spec.shape)}. One sample is shaped (1, K); else fit again."
        )


def _spec_with_labels(spec: OutputSpec, output: Tensor, target: Tensor) -> OutputSpec:
    """Give the spec by which to read labelled samples, after a fit that had no labels.

    Such a fit took the outputs for logits. A single output may also be a regressor's, which
    ``regression=None`` leaves open.
    """
    n_outputs = output.shape[1:].numel()
    if n_outputs == 1:
        return spec._replace(regression=None)
    if n_outputs > 1:
        guess = OutputSpec.guess(output, target)
        if guess.regression or guess.multilabel:
            raise ValueError(
                "This DriftMonitor was fitted without targets, and took the outputs for the "
                "logits of classes. For other targets, give them to fit too."
            )
    return spec._replace(regression=False)


def _first_alarm(names: list[str], is_enough: Array, capital_path: Array) -> tuple[int, str]:
    """Give the first sample at which a statistic's evidence was enough, and say what changed.

    ``is_enough`` is ``(statistics, samples)``, and ``capital_path`` has the bets on a third axis.
    """
    sample = int(is_enough.any(axis=0).argmax())
    # If several statistics get there at once, name the first in the alphabet.
    name = min(name for index, name in enumerate(names) if is_enough[index, sample])
    if name == "the predicted class":  # classes have no order in which to be higher or lower
        return sample, f"{name} has changed in frequency"
    richest_bet = capital_path[names.index(name), sample].argmax()
    return sample, f"{name} is {BETS[richest_bet]} than before"


def _with_item(items: list[_Item], index: int, item: _Item) -> list[_Item]:
    """Give a copy of a list, with one item replaced."""
    return [*items[:index], item, *items[index + 1 :]]
