"""A base class that ``lightning`` and ``pytorch_lightning`` both take for their own callback."""

import sys

from lightning_utilities.core import rank_zero

# Both packages send their messages through rank_zero.log, and importing either one points that at
# its own logger. If the user has imported one already, that logger is put back below.
_users_logger = rank_zero.log if {"lightning", "pytorch_lightning"} & set(sys.modules) else None

import pytorch_lightning  # noqa: E402, I001
import lightning.pytorch  # noqa: E402

rank_zero.log = _users_logger or rank_zero.log


class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """A callback of both packages at once, so that the LightningCLI of either accepts it."""
