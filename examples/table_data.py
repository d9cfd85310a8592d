"""Tabular regression data for the examples: scikit-learn's diabetes, or a numeric CSV file."""

import csv
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from image_data import Splits, split
from sklearn.datasets import load_diabetes
from torch.utils.data import TensorDataset


def read_table(
    path: Path, target: str | None, sep: str | None = None, decimal: str = "."
) -> tuple[np.ndarray, np.ndarray]:
    """Features and target from a UTF-8 file with one header line. Anything unclear is refused."""
    try:
        if sep is None:
            last_lines = path.read_text(encoding="utf-8").strip().splitlines()[-20:]
            sep = csv.Sniffer().sniff("\n".join(last_lines), ",;\t").delimiter
        with warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)  # rows longer than the header
            table = pd.read_csv(
                path,
                sep=sep,
                dtype=str,
                index_col=False,
                skip_blank_lines=False,
                keep_default_na=False,
            )
    except (OSError, ValueError, csv.Error, pd.errors.ParserWarning) as error:
        raise SystemExit(
            f"Cannot read {path}: {str(error).strip()}\nExpected UTF-8 text with the header on its "
            "first line, and columns parted by commas, semicolons or tabs (or pass --sep)."
        ) from None
    table = table.fillna("").map(str.strip).rename(columns=str.strip)
    named = ~table.columns.str.startswith("Unnamed:")
    table = table.loc[table.ne("").any(axis=1), table.ne("").any() | named]
    if table.shape[1] < 2 or len(table) < 50:
        raise SystemExit(
            f"{path} has {len(table)} rows and the columns {list(table.columns)}; expected 50 rows "
            "or more, a target and a feature at least. For another separator, pass --sep."
        )
    names = pd.Series(table.columns)
    if (
        pd.to_numeric(names, errors="coerce").notna().all()
        or names.str.startswith("Unnamed:").any()
    ):
        raise SystemExit(
            f"The first line of {path} reads {list(names)}; expected a name for every column. "
            "Put the header first, and drop any column of row numbers."
        )
    swapped = table if decimal == "." else table.map(lambda cell: cell.translate({46: 44, 44: 46}))
    numbers = swapped.apply(pd.to_numeric, errors="coerce").astype(float)
    bad = np.argwhere(~np.isfinite(numbers.to_numpy()))
    if len(bad):
        row, column = bad[0]
        raise SystemExit(
            f"{path}, line {table.index[row] + 2}, column {names[column]!r}: got "
            f"{table.iat[row, column]!r}, expected a plain number ({len(bad)} such cells). Fill or "
            "drop them; for a decimal comma, pass --decimal ,"
        )
    target = names.iloc[-1] if target is None else target
    if target not in table.columns:
        raise SystemExit(
            f"{path} has no column {target!r}; pass --target with one of {list(names)}."
        )
    print(f"{len(table)} rows, {len(names) - 1} features, target {target!r}")
    return numbers.drop(columns=target).to_numpy(), numbers[target].to_numpy()


class Table(Splits):
    """40% to train, 5% to validate, 35% to calibrate, 20% to test; standardised on the first."""

    def __init__(
        self,
        path: str | None = None,
        target: str | None = None,
        sep: str | None = None,
        decimal: str = ".",
        batch_size: int = 64,
    ) -> None:
        arrays = (
            load_diabetes(return_X_y=True)
            if path is None
            else read_table(Path(path), target, sep, decimal)
        )
        x, y = (torch.tensor(array) for array in arrays)
        parts = split(range(len(y)), 0.4, 0.05, 0.35, 0.2)
        train = parts[0].indices
        self.mean, self.std = y[train].mean(), y[train].std().clamp(min=1e-12)
        x = (x - x[train].mean(0)) / x[train].std(0).clamp(min=1e-12)
        x, y, self.features = x.float(), ((y - self.mean) / self.std).float(), x.shape[1]
        super().__init__([TensorDataset(x[p.indices], y[p.indices]) for p in parts], batch_size)
