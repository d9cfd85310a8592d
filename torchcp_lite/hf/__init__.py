"""Hugging Face's ``pipeline`` and ``generate`` with a calibration. It needs the ``hf`` extra."""

from .generation import LogitsProcessor
from .loading import pipeline

__all__ = ["LogitsProcessor", "pipeline"]
