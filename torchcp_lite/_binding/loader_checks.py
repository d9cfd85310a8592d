"""Whether a loader can give a calibration set."""

from .._data.indices import share_indices
from .._data.loaders import Loader, check_loader, is_indexed
from .._errors import inform
from .._fit.fitting import FitOptions, learning_count, learning_share
from .._fit.pipeline import Pipeline


def check_loaders(
    pipeline: Pipeline, loader: Loader, head_loader: Loader | None, options: FitOptions
) -> None:
    """Refuse loaders that cannot serve, and report options that would have no effect."""
    check_loader(loader, "The calibration loader", pipeline.needs_targets)
    splits = pipeline.needs_unseen_samples and learning_share(
        pipeline, head_loader is not None, options
    )
    if options.learn_share is not None and not splits:
        inform(
            "learn_share has no effect: it divides the samples between a rule and something that "
            "learns, and here there are not both. Leave it out."
        )
    if head_loader is None:
        return
    check_loader(head_loader, "head_loader")
    if pipeline.head is None:
        raise ValueError("Got head_loader but no head. Pass head=QuantileHead(), or leave it out.")
    if loader is head_loader or share_indices(loader, head_loader):
        raise ValueError(
            "head_loader holds samples of the calibration loader, which would make the guarantee "
            "false. Pass other samples, such as the training data, or leave head_loader out."
        )


def check_row_count(
    pipeline: Pipeline, loader: Loader, head_loader: Loader | None, options: FitOptions
) -> None:
    """Refuse, before any work, a data set that is too small for the rule to be fitted."""
    rows = len(getattr(loader, "dataset", ())) if is_indexed(loader) else 0
    if pipeline.rule is not None and rows > 1:
        share = learning_share(pipeline, head_loader is not None, options)
        learning = learning_count(pipeline, rows, share, options) if share else 0
        pipeline.rule._check_reachable(rows - learning)
