"""Handing metrics, figures and rewritten checkpoints to the Trainer's loggers."""

import copy
import os
import time
import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import LightningModule, Trainer

from ..._errors import warn
from ..._fit.evaluation import Evaluation, Summary
from ...plots.summaries import draw_figures
from ..checkpoints.save_log import is_within
from ..lightning_private import lineage, running_loaders
from ..trainer_runtime import TrainerRuntime

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def log_figures(trainer: Trainer, figures: dict[str, "Figure"]) -> None:
    """Through each logger's own image API, or else as PNG files in the run's folder."""
    for logger in trainer.loggers:
        try:
            folder = None
            for tag, figure in figures.items():
                if not _log_natively(logger, tag, figure, trainer.global_step):
                    folder = folder or _run_folder(trainer, logger)
                    with get_filesystem(folder).open(f"{folder}/{_file_name(tag)}", "wb") as file:
                        figure.savefig(file, format="png", dpi=120)
        except Exception as error:  # the test's metrics must still be logged
            warn(
                f"{type(logger).__name__} could not take the figures ({error!r}). Mend that, or "
                "pass figures=False to the callback."
            )


def _log_natively(logger: Any, tag: str, figure: "Figure", step: int) -> bool:
    if "WandbLogger" in lineage(logger):
        logger.log_image(tag, [figure], step=step)
    elif "MLFlowLogger" in lineage(logger):
        logger.experiment.log_figure(logger.run_id, figure, _file_name(tag))
    elif hasattr(type(getattr(logger, "experiment", None)), "add_figure"):  # TensorBoard
        logger.experiment.add_figure(tag, figure, step, close=False)
    else:
        return False
    return True


def _file_name(tag: str) -> str:
    return "".join(c if c.isalnum() or c in "-_" else "_" for c in tag) + ".png"


def _run_folder(trainer: Trainer, logger: Any) -> str:
    """Its ``log_dir``, or else the folder above where ``ModelCheckpoint`` would save by default."""
    folder, version = logger.log_dir, logger.version
    if not folder:
        if version in (None, ""):
            version = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
        version = version if isinstance(version, str) else f"version_{version}"
        root = logger.save_dir or trainer.default_root_dir
        folder = os.path.join(root, str(logger.name or ""), version)
    get_filesystem(folder).makedirs(folder, exist_ok=True)
    return str(folder)


def upload_again(trainer: Trainer, rewritten: list[str]) -> None:
    """Loggers that upload each checkpoint as it is saved have sent these without a calibration."""
    for saver in trainer.checkpoint_callbacks if trainer.is_global_zero else ():
        own = [path for path in rewritten if is_within(path, saver)]
        told: Any = saver
        if getattr(saver, "save_top_k", None) == -1:  # without a monitor it lists its last alone
            told = copy.copy(saver)
            told.best_k_models = {**dict.fromkeys(own), **told.best_k_models}
        for logger in trainer.loggers if own else ():
            try:
                logger.after_save_checkpoint(told)
            except Exception as error:
                warn(
                    f"{type(logger).__name__} could not upload {', '.join(own)} again ({error!r}), "
                    "so its copies lack the calibration. Upload those files yourself."
                )


def suffix(trainer: Trainer, index: int) -> str:
    """Give the ending that tells one loader's metrics from another's."""
    return f"/dataloader_idx_{index}" if len(running_loaders(trainer)) > 1 else ""


def log_values(module: LightningModule, name: str, values: dict[str, float], ending: str) -> None:
    """Log metrics under a callback's name. All ranks agree, so syncing only quiets a warning."""
    named: dict[str, Any] = {f"{name}/{key}{ending}": value for key, value in values.items()}
    module.log_dict(named, sync_dist=True, add_dataloader_idx=False)


def log_test_figures(
    trainer: Trainer,
    evaluation: Evaluation,
    summary: Summary,
    tag: str,
    class_names: Sequence[str] | None,
) -> None:
    """Draw a test's figures for the loggers. ``tag`` has ``{}`` where each figure's name goes."""
    before, _, after = tag.rpartition("{}")

    def hand_over() -> None:
        drawn = draw_figures(summary, evaluation, class_names)
        log_figures(trainer, {f"{before}{key}{after}": figure for key, figure in drawn.items()})

    if trainer.loggers and not getattr(trainer, "fast_dev_run", False):
        TrainerRuntime(trainer).on_rank_zero(hand_over)
