"""Whether a fit's loaders can serve its pipeline, as far as that shows before any is read."""

from .._data.indices import share_indices
from .._data.loaders import Loader, check_loader, data_set_length
from .._errors import inform
from .._fit.fitting import FitOptions, learning_count, learning_share
from .._fit.pipeline import Pipeline


def check_loaders(
    pipeline: Pipeline, loader: Loader, head_loader: Loader | None, options: FitOptions
) -> None:
    """Refuse loaders that cannot serve, and report options that would have no effect."""
    check_loader(loader, "The calibration loader", pipeline.needs_targets)
    share = learning_share(pipeline, options, head_has_samples=head_loader is not None)
    splits_the_samples = pipeline.needs_unseen_samples and share > 0
    if options.learn_share is not None and not splits_the_samples:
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


def check_enough_samples(
    pipeline: Pipeline, loader: Loader, head_loader: Loader | None, options: FitOptions
) -> None:
    """Refuse a data set that is too small for the rule to be fitted."""
    n_samples = data_set_length(loader)
    # A length of 0 means that it is unknown, and a single item may be a whole graph of samples.
    if pipeline.rule is None or n_samples <= 1:
        return
    head_has_samples = head_loader is not None
    n_learnt = learning_count(pipeline, n_samples, options, head_has_samples=head_has_samples)
    pipeline.rule._check_enough_samples(n_samples - n_learnt)
