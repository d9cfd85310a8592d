"""Handing figures and rewritten checkpoints to the Trainer's loggers."""

import copy
import os
import re
import time
import uuid
from typing import TYPE_CHECKING, Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer

from ..._errors import warn
from ..checkpoints.save_log import is_within
from ..lightning_private import class_names_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def log_figures(trainer: Trainer, figures: dict[str, "Figure"]) -> None:
    """Log figures through each logger's own image API, or else as PNG files in its folder."""
    for logger in trainer.loggers:
        try:
            folder = None  # found once for all figures, since its name may be random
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
    """Log a figure through the logger's own API, and tell whether it has one."""
    if "WandbLogger" in class_names_of(logger):
        logger.log_image(tag, [figure], step=step)
    elif "MLFlowLogger" in class_names_of(logger):
        logger.experiment.log_figure(logger.run_id, figure, _file_name(tag))
    elif hasattr(type(getattr(logger, "experiment", None)), "add_figure"):  # TensorBoard
        logger.experiment.add_figure(tag, figure, step, close=False)
    else:
        return False
    return True


def _file_name(tag: str) -> str:
    return re.sub(r"[^\w-]", "_", tag) + ".png"


def _run_folder(trainer: Trainer, logger: Any) -> str:
    """Make the logger's ``log_dir``, or else the folder above Lightning's default checkpoints."""
    folder = logger.log_dir
    if not folder:
        version = logger.version
        if version in (None, ""):
            version = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
        elif not isinstance(version, str):
            version = f"version_{version}"
        root = logger.save_dir or trainer.default_root_dir
        folder = os.path.join(root, str(logger.name or ""), version)
    get_filesystem(folder).makedirs(folder, exist_ok=True)
    return str(folder)


def upload_again(trainer: Trainer, rewritten: list[str]) -> None:
    """Have the loggers upload the ``rewritten`` checkpoints again, which now hold a calibration."""
    if not trainer.is_global_zero:
        return
    for saver in trainer.checkpoint_callbacks:
        paths = [path for path in rewritten if is_within(path, saver)]
        if not paths:
            continue
        listing_all = _listing_all(saver, paths)
        for logger in trainer.loggers:
            try:
                logger.after_save_checkpoint(listing_all)
            except Exception as error:
                warn(
                    f"{type(logger).__name__} could not upload {', '.join(paths)} again "
                    f"({error!r}), so its copies lack the calibration. Upload those files yourself."
                )


def _listing_all(saver: Any, paths: list[str]) -> Any:
    """Give ``saver``, or a copy of it, that lists ``paths`` among its checkpoints.

    A logger uploads the files that a ``ModelCheckpoint`` lists. With ``save_top_k=-1`` that keeps
    every file, but may list only the last.
    """
    if getattr(saver, "save_top_k", None) != -1:
        return saver
    listing_all = copy.copy(saver)
    listing_all.best_k_models = {**dict.fromkeys(paths), **saver.best_k_models}
    return listing_all
