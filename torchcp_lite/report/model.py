"""``model_report``: one page on whether a model's guarantee holds, and where it does not."""

import math
import os
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from .._data.batches import BatchFn
from .._data.indices import sampled_indices
from .._data.loaders import is_indexed
from .._inputs.arguments import check_instance
from .._running.given_inputs import BATCH_SIZE, Given, refuse_other_index_order
from .._torch.tensors import ArrayLike
from ..wrappers import CalibratedModel, ConformalModel
from ..wrappers.info import facts_of
from ..wrappers.wrapper import Wrapper
from .columns import Column, named_columns, read_column
from .details import DetailedEvaluation
from .measured import Measured
from .page import Text, as_html, as_text, save_page
from .sections import Sections
from .slices import WeakSlice, can_be_searched, find_weak_slices


class ModelReport:
    """The result of ``model_report``. Print it, show it in a notebook, or save it as a page.

    Args:
        measured: What was measured. ``model_report`` builds this object for you.
        title: The page's heading.
    """

    def __init__(self, measured: Measured, title: str) -> None:
        self._measured = measured
        self._title = title

    @property
    def holds(self) -> bool | None:
        """Whether the test set agrees with the guarantee.

        It is None if there is no guarantee to test, as for a calibrator alone or a time-series
        rule.
        """
        verdict = self._measured.verdict
        if verdict is None:
            return None
        return not verdict.shortfalls

    @property
    def metrics(self) -> dict[str, float]:
        """What the wrapper's ``evaluate`` gives for the same samples."""
        return dict(self._measured.metrics)

    @property
    def weak_slices(self) -> list[WeakSlice]:
        """The subsets of the test set with lower coverage than the rest, weakest first.

        They are found from the ``columns`` that you passed to ``model_report``.
        """
        return list(self._measured.weak_slices)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page.

        It shows a few test samples, unless you passed ``examples=False`` to ``model_report``.

        Args:
            path: The HTML file to write.
        """
        save_page(path, self._title, self._repr_html_())

    def _repr_html_(self) -> str:
        blocks = [Text(self._title, "h1"), *Sections(self._measured).blocks()]
        return as_html(blocks, is_narrow=True)

    def __repr__(self) -> str:
        sections = Sections(self._measured)
        banner = sections.banner()
        paragraphs = [banner.headline, *banner.paragraphs]
        guarantee = self._measured.guarantee
        if guarantee is not None:
            paragraphs.insert(0, guarantee)
        paragraphs += [*sections.results_in_words(), *sections.cautions()]
        return as_text(paragraphs)


def model_report(
    wrapped: ConformalModel | CalibratedModel,
    loader_or_inputs: Any,
    targets: ArrayLike | None = None,
    *,
    columns: Any = None,
    groups: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    title: str = "Model report",
    examples: bool = True,
    batch_size: int = BATCH_SIZE,
    batch_fn: BatchFn | None = None,
    progress: bool = True,
    check_data: bool = True,
    sharded: bool | None = None,
) -> ModelReport:
    """Report on a fitted wrapper, for a reader who must decide whether to ship it.

    The page has the guarantee and whether the test set agrees with it, the sizes of the sets or
    intervals, tables by class and group, the reliability diagram, examples, and the calibration's
    settings. Pass test samples that were used for neither training nor calibration.

    Args:
        wrapped: A fitted ``ConformalModel`` or ``CalibratedModel``, such as
            ``callback.wrap(model)``.
        loader_or_inputs: If you pass ``targets``, the inputs. Otherwise a ``Dataset`` or an
            iterable of batches.
        targets: The true label or value for each input.
        columns: Metadata about the test samples, such as site, device or age, as a data frame or a
            dict of columns. The report names the values for which coverage is lower than elsewhere.
            Columns may have numbers, categories, dates and missing values. They are matched to the
            samples by order, so the loader must not shuffle.
        groups: If you pass ``targets``, each sample's group, for a table by group.
        weights: If you pass ``targets``, each sample's weight. They are needed if ``fit`` had
            weights.
        title: The page's heading.
        examples: False keeps the test samples' images and labels off the page.
        batch_size: How many samples of a ``Dataset`` or of the inputs a module gets at once.
        batch_fn: Unpacks a batch, as in ``ConformalModel.fit``.
        progress: Show a progress bar.
        check_data: False skips the check that the data set's ``classes`` match ``class_names``.
        sharded: Whether each rank yields a different shard, as in ``ConformalModel.fit``.
    """
    check_instance(
        wrapped, "wrapped", Wrapper, "ConformalModel(model, rule) or callback.wrap(model)"
    )
    given = Given(loader_or_inputs, targets, groups, weights, batch_size, batch_fn)
    read_columns = [] if columns is None else _read_columns(columns, given)
    n_images = math.inf if examples else 0
    with wrapped._test_outputs(given, progress, check_data, sharded, n_images) as source:
        pipeline = wrapped.pipeline.copy()
        evaluation = DetailedEvaluation(pipeline, keeps_losses=bool(read_columns))
        if read_columns and not evaluation.claims:
            raise ValueError(
                "columns is for finding where coverage is low, but this wrapper has no rule that "
                "gives any. Leave it out, or use a ConformalModel."
            )
        if read_columns and source.processes.world_size > 1:
            raise ValueError(
                "columns cannot be paired with samples that several processes share. Make the "
                "report in one process, with a plain loader."
            )
        summary = evaluation.over(source)
    summary.refuse_empty()

    details = evaluation.details
    weak_slices = []
    if read_columns:
        _check_lengths(read_columns, details.n_samples)
        weak_slices = find_weak_slices(details.losses_in_order(), read_columns)
        details.losses = []
    info = wrapped.info
    measured = Measured(
        pipeline,
        summary,
        details,
        evaluation.values(summary),
        evaluation.verdict(summary),
        weak_slices,
        [column.name for column in read_columns],
        [column.name for column in read_columns if not can_be_searched(column)],
        info["guarantee"],
        facts_of(info, wrapped.model),
        shows_samples=bool(examples),
    )
    return ModelReport(measured, str(title))


def _read_columns(columns: Any, given: Given) -> list[Column]:
    """Read the columns, and refuse them if their order cannot be that of the samples."""
    named = named_columns(columns)
    refuse_other_index_order(given, *(contents for _, contents in named))
    read = [read_column(name, contents) for name, contents in named]
    loader = given.data
    if given.targets is not None and hasattr(given.targets, "__len__"):
        _check_lengths(read, len(given.targets))
    elif isinstance(loader, DataLoader) and is_indexed(loader):
        is_in_order = (np.diff(sampled_indices(loader)) > 0).all()
        if not is_in_order:
            raise ValueError(
                "The loader shuffles or reorders its samples, so columns cannot be paired with "
                "them. Pass the data set itself, or a DataLoader with shuffle=False and no sampler."
            )
    return read


def _check_lengths(columns: list[Column], n_samples: int) -> None:
    for column in columns:
        if len(column.codes) != n_samples:
            raise ValueError(
                f"The column {column.name!r} has {len(column.codes):,} values, but there are "
                f"{n_samples:,} test samples. Give one for each, in their order, and let the "
                "loader drop none."
            )
