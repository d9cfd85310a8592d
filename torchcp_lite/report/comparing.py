"""Trying methods on outputs that are held in memory, over repeated splits.

The samples are held as ``tables``: a list with one ``Samples`` for each shape of output, since
images of several sizes cannot be stacked. Usually there is just one. A sample's ``index`` is its
number among the samples of all the tables.
"""

import copy
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._data.batches import BatchFn, Call
from .._data.indices import repeat_problem
from .._data.loaders import Loader, check_loader
from .._data.runtime import Runtime
from .._errors import CalibrationWarning, warn
from .._fit.evaluation import Evaluation, Summary
from .._fit.fitting import FitOptions, fit_pipeline
from .._fit.output_checks import check_first_outputs
from .._fit.outputs import CLASS_DISTRIBUTIONS, ModelOutput, find_output
from .._fit.pipeline import Pipeline
from .._fit.sources import HeldOutputs
from .._inputs.arguments import check_instance, check_integer, check_rate
from .._inputs.class_names import check_names, numbers_for_names
from .._inputs.samples import Samples
from .._math.draws import seeded_permutation
from .._model.network import Network, OutputFn
from .._model.side_effects import buffers_kept
from .._running.loader_outputs import LoaderOutputs
from .._running.process_group import plain_loader
from .._running.reader import Reader
from .._tasks.classes import Classes
from .._torch.modes import clear_caches
from .._torch.modules import device_of
from .._torch.tensors import ArrayLike, as_tensor
from ..scores import ScaledResidual
from .comparison import Comparison, Result
from .methods import Method, read_methods, usual_methods

_MOST_REPEATS = 1000
_FEWEST_SAMPLES = 4
#: Nothing is scored with it. It serves only to stack a model's pair of tensors, or a distribution's
#: mean and standard deviation, into one tensor.
_PAIR_SCORE = ScaledResidual()


def collect_outputs(
    model: nn.Module,
    loader: Loader,
    *,
    batch_fn: BatchFn | None = None,
    output_fn: OutputFn | None = None,
    class_names: Sequence[str] | None = None,
) -> tuple[Any, Any]:
    """Run a model over a loader, and return its outputs and the targets on the CPU.

    The two can be passed to :func:`compare`. Some forms are converted:

    - If the model returns two tensors, they are stacked on a last axis. If it returns a
      regression's distribution, its mean and standard deviation are stacked.
    - Class names among the targets become indices. A list of names becomes a 0 or 1 for each class.
    - If images differ in size, you get lists with one tensor per image.
    - If batches have different numbers of candidates, the logits are padded with -inf.

    Args:
        model: Your trained network.
        loader: An iterable of batches, such as a ``DataLoader``.
        batch_fn: Unpacks a batch, as in ``ConformalModel.fit``.
        output_fn: A function that runs the model, as in ``ConformalModel``.
        class_names: A name for each column of the output. Targets may then be these names.
    """
    check_instance(model, "model", nn.Module, "your trained network")
    check_loader(loader, "loader")
    problem = repeat_problem(loader)
    if problem is not None:
        warn(problem)
    clear_caches(model)

    pipeline = Pipeline()
    pipeline.name_classes(class_names)
    runtime = Runtime(device=device_of(model))
    reader = Reader(pipeline, Network(model, output_fn), runtime, batch_fn)
    with buffers_kept(model):
        batches = LoaderOutputs(reader, plain_loader(loader), run=_run_any_model).read_all(
            "Reading"
        )

    first = batches[0]
    if first.output.ndim > 2 and not all(map(first.can_join, batches)):  # images of several sizes
        outputs = [output for batch in batches for output in batch.output]
        targets = [target for batch in batches for target in batch.target]
        return outputs, targets
    if first.output.ndim == 2 and first.target.ndim == 1:  # logits, perhaps of several widths
        # ``ragged`` makes ``join`` fill up the narrower outputs with this value.
        batches = [replace(batch, ragged={"output": -math.inf}) for batch in batches]
    samples = Samples.join(batches)
    return samples.output, samples.target


def _run_any_model(network: Network, call: Call) -> ModelOutput:
    """Run a model, and read its output without knowing whether it classifies or regresses."""
    output = network.call(*call)
    if not isinstance(output, CLASS_DISTRIBUTIONS):
        output = _PAIR_SCORE._from_model(output)
    return ModelOutput(find_output(output))


def compare(
    output: ArrayLike,
    target: ArrayLike,
    *,
    alpha: float = 0.1,
    methods: Mapping[str, Any] | Sequence[Any] | None = None,
    groups: ArrayLike | None = None,
    class_names: Sequence[str] | None = None,
    repeats: int = 20,
    seed: int = 0,
    from_logits: bool = True,
) -> Comparison:
    """Compare calibrators and scores, by fitting each on half the samples and testing on the rest.

    Args:
        output: Logits, or a regressor's outputs, for samples that the model was not trained on.
        target: The true labels or values. With ``class_names``, labels may be those names.
        alpha: The miss rate. Any rule that you pass in ``methods`` keeps its own alpha.
        methods: The methods to compare, as a list or as a dict by name. Each is a rule, a score, a
            calibrator, or a calibrator paired with a rule or score. Copies are fitted, so your
            objects do not change. By default it compares the built-in methods that suit the
            outputs.
        groups: Each sample's group, for the worst group's coverage.
        class_names: A name for each column of the output.
        repeats: How many random splits, at most 1,000. All methods get the same ones.
        seed: The seed for the splits.
        from_logits: False for a classifier's probabilities.

    Example:
        >>> y = torch.linspace(-1, 1, 400)
        >>> list(compare(torch.zeros(400), y, repeats=2).to_dict())
        ['Residual']
    """
    alpha = check_rate(alpha, "alpha")
    names = check_names(class_names)
    repeats = check_integer(repeats, "repeats", 1, _MOST_REPEATS)
    seed = check_integer(seed, "seed")
    tables = _by_size(output, numbers_for_names(target, names), groups)
    n_samples = sum(map(len, tables))
    if n_samples < _FEWEST_SAMPLES:
        raise ValueError(f"Got {n_samples} samples; expected at least 4, and better some hundreds.")

    if methods is None:
        # One-hot labels become class indices, or they would be taken for multi-label targets.
        tables = [replace(t, target=Classes().indices(t.output, t.target)) for t in tables]
        tried = usual_methods(max(tables, key=len), alpha)
    else:
        tried = read_methods(methods, alpha)
    tried = {name: method._replace(from_logits=bool(from_logits)) for name, method in tried.items()}

    checked = list(tried.values())
    if methods is None:  # the usual methods all take the same outputs, so checking one will do
        checked = checked[:1]
    checked[0].rule.task.check_names(names, max(tables, key=len).output)
    for method in checked:
        _check_method(method, tables)

    orders = [seeded_permutation(n_samples, seed, f"compare {repeat}") for repeat in range(repeats)]
    results = {name: _result(method, tables, orders) for name, method in tried.items()}
    return Comparison(results, n_samples, repeats, names)


def _by_size(output: ArrayLike, target: ArrayLike, groups: ArrayLike | None) -> list[Samples]:
    """Give the samples as one table, or for images of several sizes, a table for each size."""
    shapes = []
    if isinstance(output, list | tuple):
        shapes = [tuple(np.shape(image)) for image in output]
    are_images_of_several_sizes = len(set(shapes)) >= 2 and min(map(len, shapes)) >= 2
    if not are_images_of_several_sizes:
        return [Samples.read(as_tensor(output, "output").cpu(), target, groups)]

    # With numbers in place of the images, this checks the lengths and the groups.
    numbered = Samples.read(torch.arange(len(output)), torch.arange(len(target)), groups)
    numbers_by_shape: dict[tuple[int, ...], list[int]] = {}
    for number, shape in enumerate(shapes):
        numbers_by_shape.setdefault(shape, []).append(number)
    return [
        replace(
            numbered.take(torch.tensor(same_shape)),
            output=_stacked(output, same_shape, "output"),
            target=_stacked(target, same_shape, "target"),
        )
        for same_shape in numbers_by_shape.values()
    ]


def _stacked(images: Any, chosen: list[int], name: str) -> Tensor:
    return as_tensor([as_tensor(images[number], name) for number in chosen], name).detach().cpu()


def _check_method(method: Method, tables: list[Samples]) -> None:
    """Check a method once on all the samples, before any split.

    An error then names a sample by the user's own numbering, and a warning about the outputs comes
    only once. The trial fit's warnings are dropped; :func:`_result` collects those of the splits.
    """
    pipeline = _new_pipeline(method)
    tables = [pipeline.in_layout(table) for table in tables]
    check_first_outputs(pipeline, max(tables, key=len))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CalibrationWarning)
        _fitted(method, tables)


def _new_pipeline(method: Method) -> Pipeline:
    """Make a pipeline of copies of the method's parts. A user's loss is not copied."""
    loss = getattr(method.rule, "loss", None)
    # The memo tells deepcopy that the loss has been copied already, and that it is its own copy.
    rule, calibrator = copy.deepcopy((method.rule, method.calibrator), {id(loss): loss})
    return Pipeline(rule, calibrator, from_logits=method.from_logits)


def _fitted(method: Method, tables: list[Samples]) -> Pipeline:
    pipeline = _new_pipeline(method)
    if not method.grouped:
        tables = [replace(table, groups=None) for table in tables]
    fit_pipeline(pipeline, HeldOutputs(*tables), FitOptions())
    return pipeline


def _subset(tables: list[Samples], chosen: Tensor) -> list[Samples]:
    """Take the samples with the ``chosen`` numbers, and number them anew in that order."""
    new_numbers = torch.full((sum(map(len, tables)),), -1)  # -1 for a sample that is not chosen
    new_numbers[chosen] = torch.arange(len(chosen))
    subset = []
    for table in tables:
        renumbered = replace(table, index=new_numbers[table.index])
        taken = renumbered.take(renumbered.index >= 0).in_order()
        if len(taken):
            subset.append(taken)
    return subset


def _result(method: Method, tables: list[Samples], orders: list[Tensor]) -> Result:
    """Fit a method on the first half of each order of the samples, and measure it on the second."""
    pipeline = _new_pipeline(method)
    tables = [pipeline.in_layout(table) for table in tables]
    values_by_split = []
    total = Summary()
    first_split = None  # for the figures
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CalibrationWarning)
        for order in orders:
            to_fit, to_test = order.chunk(2)
            evaluation = Evaluation(_fitted(method, _subset(tables, to_fit)))
            summary = evaluation.over(HeldOutputs(*_subset(tables, to_test)))
            values_by_split.append(evaluation.values(summary))
            total.add(replace(summary, shown=[], images=[]))  # without the samples for figures
            if first_split is None:
                first_split = (evaluation, summary)
    assert first_split is not None

    means, spreads = _means_and_spreads(values_by_split)
    # In one split, the worst class or group is low by chance alone. So each one's coverage is taken
    # over all the splits, and the worst of those replaces the mean of the splits' worst.
    worst_bound = 1.0
    for name, tally in _cell_tallies(total).items():
        n_counted = tally[1]
        if n_counted.any():
            means[name], spreads[name], bound = _worst_cell(tally, len(orders))
            worst_bound = min(worst_bound, bound)
    notes = [str(w.message) for w in caught if issubclass(w.category, CalibrationWarning)]
    return Result(method, means, spreads, worst_bound, notes[:1], *first_split)


def _means_and_spreads(
    values_by_split: list[dict[str, float]],
) -> tuple[dict[str, float], dict[str, float]]:
    means = {}
    spreads = {}
    ddof = min(1, len(values_by_split) - 1)  # a single split has a spread of 0, and not NaN
    for name in values_by_split[0]:
        column = np.array([values[name] for values in values_by_split])
        with np.errstate(invalid="ignore"):  # widths may be infinite
            means[name] = float(column.mean())
            spreads[name] = float(column.std(ddof=ddof))
    return means, spreads


def _cell_tallies(total: Summary) -> dict[str, Tensor]:
    """Give the tallies of the classes and of the groups, each under the name of its metric.

    A *cell* is one class or one group. :func:`_worst_cell` says what a tally holds.
    """
    tallies = {}
    if "worst_class_coverage" in total.sums:
        tallies["worst_class_coverage"] = total.sums["worst_class_coverage"]
    if total.groups:
        _, tallies["worst_group_coverage"] = total.group_table()
    return tallies


def _worst_cell(tally: Tensor, n_splits: int) -> tuple[float, float, float]:
    """Give the lowest coverage of any cell, its standard error, and an upper bound on it.

    ``tally`` has a column for each cell, summed over all splits. Its rows are the covered truths,
    the counted truths, and the sum of each sample's squared number of truths.

    The bound is the least of the cells' Clopper-Pearson bounds, which share a 2.5% chance to fail.
    """
    from scipy.stats import beta

    covered, counted, squared_counts = tally[:, tally[1] > 0].numpy()
    coverages = covered / counted
    times_tested = max(1, n_splits / 2)  # on average, for a sample that is tested at all
    # The number of independent samples that a cell is worth. An image's pixels may all be missed
    # together, hence the squares.
    n_effective = np.maximum(1, counted**2 / squared_counts / times_tested)
    n_missed = np.maximum((1 - coverages) * n_effective, 1e-9)  # a Beta's parameter must be above 0
    bounds = beta.isf(0.025 / len(coverages), coverages * n_effective + 1, n_missed)
    worst = coverages.argmin()
    error = np.sqrt(coverages[worst] * (1 - coverages[worst]) / n_effective[worst])
    return float(coverages[worst]), float(error), float(bounds.min())
