"""Trying methods on outputs that are held in memory, over repeated splits."""

import copy
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._binding.calibration import Calibration
from .._data.batches import BatchFn
from .._data.indices import repeat_problem
from .._data.loaders import Loader, check_loader
from .._data.runtime import Runtime
from .._errors import CalibrationWarning, warn
from .._fit.evaluation import Evaluation, Summary
from .._fit.fitting import FitOptions
from .._fit.output_checks import inspect_first
from .._fit.outputs import CLASS_DISTRIBUTIONS, ModelOutput
from .._fit.pipeline import Pipeline
from .._fit.sources import HeldOutputs
from .._inputs.arguments import check_instance, check_integer, check_rate
from .._inputs.class_names import check_names, numbers_for_names
from .._inputs.samples import Samples
from .._math.draws import shuffled
from .._model.network import Network, OutputFn
from .._model.weights import buffers_kept
from .._running.loader_outputs import LoaderOutputs
from .._running.process_group import plain_loader
from .._running.reader import Reader
from .._tasks.classes import Classes
from .._torch.modes import clear_caches
from .._torch.modules import device_of
from .._torch.tensors import ArrayLike, as_tensor
from ..scores import ScaledResidual
from ..scores.base import read_output
from .comparison import Comparison, Result
from .methods import Method, given_methods, usual_methods

_MOST_REPEATS = 1000
_PAIR = ScaledResidual()  # reads pairs and distributions


def collect_outputs(
    model: nn.Module,
    loader: Loader,
    *,
    batch_fn: BatchFn | None = None,
    output_fn: OutputFn | None = None,
    class_names: Sequence[str] | None = None,
) -> tuple[Any, Any]:
    """Run a model once over a loader, as a wrapper would: the outputs and targets, on the CPU.

    A pair of tensors is stacked along a last axis, and so are the mean and the standard deviation
    of a distribution over numbers. Targets that are ``class_names`` come back as indices, or as a
    0 or 1 for each name where a sample has a list of them. Images of several sizes come back in
    lists, with a tensor for each, which :func:`compare` takes too. Logits of several widths are
    filled up with -inf, as ``padded=True`` takes them.

    Args:
        model: Your trained network.
        loader: An iterable of batches, such as a ``DataLoader``.
        batch_fn: Unpacks a batch, as in ``ConformalModel.fit``.
        output_fn: ``output_fn(model, *inputs, **kwargs)``, if ``model(...)`` is not the output.
        class_names: A name for each column of the output. Targets may then be these names.
    """
    check_instance(model, "model", nn.Module, "your trained network")
    check_loader(loader, "loader")
    if problem := repeat_problem(loader):
        warn(problem)
    clear_caches(model)

    def run(network: Network, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelOutput:
        output = network.call(args, kwargs)
        of_classes = isinstance(output, CLASS_DISTRIBUTIONS)
        return ModelOutput(read_output(output if of_classes else _PAIR._from_model(output)))

    pipeline = Pipeline()
    pipeline.name_classes(class_names)
    reader = Reader(pipeline, Network(model, output_fn), Runtime(device_of(model)), batch_fn)
    reader.run = run
    with buffers_kept(model):
        chunks = LoaderOutputs(reader, plain_loader(loader)).collected("Reading")
    if chunks[0].output.ndim > 2 and not all(map(chunks[0].alike, chunks)):
        return [one for c in chunks for one in c.output], [one for c in chunks for one in c.target]
    if chunks[0].output.ndim == 2 and chunks[0].target.ndim == 1:
        chunks = [replace(chunk, ragged={"output": -math.inf}) for chunk in chunks]
    rows = Samples.join(chunks)
    return rows.output, rows.target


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
    """Compare calibrators and scores: fit each on half of the samples and measure it on the others.

    Args:
        output: Logits, or a regressor's outputs, of samples that the model has never learnt from.
        target: The truths; with ``class_names``, they may be those names.
        alpha: The miss rate. A rule of your own keeps its own.
        methods: Your own, by name or in a list: rules, scores or calibrators, alone or in pairs.
            They are copied, and not fitted. By default the usual ones for such outputs.
        groups: Each sample's group, for the worst group's coverage.
        class_names: In the order of the output's columns.
        repeats: How many random splits, at most 1,000. All methods get the same ones.
        seed: For the splits.
        from_logits: False for a classifier's probabilities.

    Example:
        >>> y = torch.linspace(-1, 1, 400)
        >>> list(compare(torch.zeros(400), y, repeats=2).to_dict())
        ['Residual']
    """
    level, names = check_rate(alpha, "alpha"), check_names(class_names)
    repeats, seed = check_integer(repeats, "repeats", 1, _MOST_REPEATS), check_integer(seed, "seed")
    tables = _by_size(output, numbers_for_names(target, names), groups)
    if (count := sum(map(len, tables))) < 4:
        raise ValueError(f"Got {count} samples; expected at least 4, and better some hundreds.")
    if methods is None:
        tables = [replace(t, target=Classes().indices(t.output, t.target)) for t in tables]
    rows = max(tables, key=len)
    tried = usual_methods(rows, level) if methods is None else given_methods(methods, level)
    tried = {name: method._replace(from_logits=bool(from_logits)) for name, method in tried.items()}
    task = next(iter(tried.values())).rule.task
    task.check_names(names, rows.output)
    # On all the rows, so that an error gives a row's own number and a warning comes once.
    for method in list(tried.values())[: 1 if methods is None else None]:
        inspect_first(_pipeline(method), _pipeline(method).in_layout(rows))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", CalibrationWarning)
            _fitted(method, list(map(_pipeline(method).in_layout, tables)))
    orders = [shuffled(count, seed, f"compare {repeat}") for repeat in range(repeats)]
    results = {name: _result(method, tables, orders) for name, method in tried.items()}
    return Comparison(results, count, repeats, names)


def _by_size(output: ArrayLike, target: ArrayLike, groups: ArrayLike | None) -> list[Samples]:
    """Give the samples as one table, or as one for each size where they are such images."""
    shapes = [np.shape(one) for one in output] if isinstance(output, list | tuple) else []
    if len(set(shapes)) < 2 or min(map(len, shapes)) < 2:
        return [Samples.read(as_tensor(output, "output").cpu(), target, groups)]
    numbered = Samples.read(torch.arange(len(output)), torch.arange(len(target)), groups)
    places: dict[tuple[int, ...], list[int]] = {}
    for place, shape in enumerate(shapes):
        places.setdefault(tuple(shape), []).append(place)

    def stacked(values: Any, own: list[int], name: str) -> Tensor:
        return as_tensor([as_tensor(values[place], name) for place in own], name).detach().cpu()

    return [
        replace(
            numbered.take(torch.tensor(own)),
            output=stacked(output, own, "output"),
            target=stacked(target, own, "target"),
        )
        for own in places.values()
    ]


def _half(tables: list[Samples], chosen: Tensor) -> list[Samples]:
    """Take the samples with these numbers, and number them anew in that order."""
    places = torch.full((sum(map(len, tables)),), -1).index_put(
        (chosen,), torch.arange(len(chosen))
    )
    renumbered = (replace(rows, index=places[rows.index]) for rows in tables)
    return list(filter(len, (rows.take(rows.index >= 0).in_order() for rows in renumbered)))


def _pipeline(method: Method) -> Pipeline:
    rule, calibrator = copy.deepcopy(
        method[:2], {id(loss := getattr(method.rule, "loss", None)): loss}
    )
    return Pipeline(rule, calibrator, None, method.from_logits, False)


def _fitted(method: Method, tables: list[Samples]) -> Pipeline:
    calibration = Calibration(_pipeline(method))
    own = [rows if method.grouped else replace(rows, groups=None) for rows in tables]
    calibration.fit_outputs(HeldOutputs(*own), FitOptions())
    return calibration.pipeline


def _result(method: Method, tables: list[Samples], orders: list[Tensor]) -> Result:
    found, total, first, tables = [], Summary(), None, [*map(_pipeline(method).in_layout, tables)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CalibrationWarning)
        for order in orders:
            old, new = (_half(tables, half) for half in order.chunk(2))
            evaluation = Evaluation(_fitted(method, old))
            summary = evaluation.over(HeldOutputs(*new))
            found.append(evaluation.values(summary))
            first = first or (evaluation, summary)
            total.add(replace(summary, shown=[], images=[]))
    table = {key: np.array([values[key] for values in found]) for key in found[0]}
    with np.errstate(invalid="ignore"):  # widths may be infinite
        means = {key: float(column.mean()) for key, column in table.items()}
        spreads = {key: float(column.std(ddof=len(found) > 1)) for key, column in table.items()}
    # The worst of one split is low by chance alone, so take the worst of the means.
    tallies = {"worst_class_coverage": total.sums.get("worst_class_coverage")}
    tallies["worst_group_coverage"] = total.group_table()[1] if total.groups else None
    most = 1.0
    for key, tally in tallies.items():
        if tally is not None and tally[1].any():
            means[key], spreads[key], bound = _worst_cell(tally, len(orders))
            most = min(most, bound)
    notes = [str(w.message) for w in caught if issubclass(w.category, CalibrationWarning)]
    assert first is not None
    return Result(method, means, spreads, most, notes[:1], *first)


def _worst_cell(tally: Tensor, splits: int) -> tuple[float, float, float]:
    """The lowest coverage, its standard error, and an upper bound that allows for many cells."""
    from scipy.stats import beta

    covered, counted, *squares = tally[:, tally[1] > 0].numpy()
    rates = covered / counted
    # Splits share their rows, and an image's pixels may all be missed together.
    rows = np.maximum(1, counted**2 / (squares[0] if squares else counted) * 2 / splits)
    bounds = beta.isf(0.025 / len(rates), rates * rows + 1, np.maximum((1 - rates) * rows, 1e-9))
    worst = rates.argmin()
    error = np.sqrt(rates[worst] * (1 - rates[worst]) / rows[worst])
    return float(rates[worst]), float(error), float(bounds.min())
