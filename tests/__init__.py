"""The tests, in folders that mirror the package. Shared helpers are in ``support``.

The settings below are made here, and not in conftest.py, because they must precede the import of
torch, and must also reach the scripts that tests start with ``python -m tests...``.
"""

import gc
import os

# Workers and ranks already fill the cores, and the idle threads of a pool spin.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"

# With torch and Lightning loaded, Python's default of 700 spends up to a quarter of the time
# looking for cycles among a million objects that never die.
gc.set_threshold(100_000)
