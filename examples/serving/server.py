"""A server that recalibrates from its log.

A FastAPI server returns a digit classifier's sets, logs its raw outputs and watches for drift. When
labels have come in, the server fits a new calibration and swaps it in.

python -m examples.serving.server

POST /predict      {"images": [[64 numbers from 0 to 1], ...]} gives a record for each, with an "id"
POST /labels       {"17": "three", ...} gives the truths, whenever they become known
POST /recalibrate  fits on the latest labelled outputs, and serves that calibration from then on
GET  /info         says what the calibration is, and whether drift has been found

The log holds the model's RAW outputs. A result's logits are calibrated already, and a fit on those
would give a false guarantee. Have a random choice of the samples labelled, and not only the
doubtful ones: the guarantee is for samples like those that were labelled.
"""

import argparse
import json
import sqlite3
import threading
from pathlib import Path
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI, HTTPException
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from sklearn.datasets import load_digits
from torch import Tensor, nn

import torchcp_lite as cp

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
N_PIXELS = 64
MOST_IMAGES = 1000  # in one request
DRIFT_BATCH = 64  # an update of the monitor costs about as much for many samples as for one
FEWEST_LABELS, MOST_LABELS = 200, 5000  # for a recalibration


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(N_PIXELS, 32), nn.ReLU(), nn.Linear(32, len(NAMES))).eval()


def digits() -> tuple[Tensor, Tensor]:
    """Give the digits in a fixed random order: 600 to train, 500 to calibrate, and the others."""
    images, labels = (torch.tensor(array) for array in load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return images[order].float() / 16, labels[order]


def prepare(folder: Path) -> None:
    """Train and calibrate a model, and write both to the folder."""
    torch.manual_seed(0)
    images, labels = digits()
    model = network()
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(100):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images[:600]), labels[:600]).backward()
        optimiser.step()
    wrapped = cp.ConformalModel(
        model,
        cp.SplitConformal(cp.LAC(), alpha=0.05),
        calibrator=cp.TemperatureScaling(),
        class_names=NAMES,
        drift=cp.DriftMonitor(),
    )
    wrapped.fit(images[600:1100], labels[600:1100], progress=False)
    wrapped.save_calibration(folder / "calibration.pt", notes={"samples": "held out from training"})
    torch.save(model.state_dict(), folder / "weights.pt")


class Log:
    """The model's raw outputs, and the labels that have come for them."""

    def __init__(self, path: Path) -> None:
        self._lock = threading.Lock()
        self._database = sqlite3.connect(path, check_same_thread=False)
        self._database.execute(
            "CREATE TABLE IF NOT EXISTS log (id INTEGER PRIMARY KEY, output TEXT, label TEXT)"
        )

    def add(self, outputs: Tensor) -> list[int | None]:
        """Keep some outputs, and give their IDs."""
        insert = "INSERT INTO log (output) VALUES (?)"
        texts = [json.dumps(output) for output in outputs.tolist()]
        with self._lock, self._database as database:
            return [database.execute(insert, [text]).lastrowid for text in texts]

    def label(self, labels: dict[int, str]) -> None:
        """Keep all of these labels, or none if an ID is unknown."""
        update = "UPDATE log SET label = ? WHERE id = ?"
        with self._lock, self._database as database:
            for sample, label in labels.items():
                if not database.execute(update, [label, str(sample)]).rowcount:
                    raise HTTPException(404, f"There is no sample with the ID {sample}.")

    def latest_labelled(self) -> tuple[list[list[float]], list[str]]:
        select = "SELECT output, label FROM log WHERE label IS NOT NULL ORDER BY id DESC LIMIT ?"
        with self._lock:
            found = self._database.execute(select, [MOST_LABELS]).fetchall()
        return [json.loads(output) for output, _ in found], [label for _, label in found]


class InService:
    """One calibration, with the results that wait for its drift monitor."""

    def __init__(self, path: Path, model: nn.Module) -> None:
        self.wrapped = cp.ConformalModel.load_calibration(path, model)
        self._lock = threading.Lock()
        self._waiting: list[Tensor] = []

    def records(self, outputs: Tensor) -> list[dict[str, Any]]:
        result = self.wrapped.postprocess(outputs)
        with self._lock:
            self._waiting += list(result["logits"])  # the monitor takes what the wrapper gives
            if len(self._waiting) >= DRIFT_BATCH:
                self.wrapped.drift.update(torch.stack(self._waiting))
                self._waiting = []
        return self.wrapped.to_records(result)


class Request(BaseModel):
    images: list[list[float]]

    def as_tensor(self) -> Tensor:
        are_whole = all(len(image) == N_PIXELS for image in self.images)
        are_in_range = all(0 <= pixel <= 1 for image in self.images for pixel in image)
        if not (1 <= len(self.images) <= MOST_IMAGES and are_whole and are_in_range):
            raise HTTPException(
                422, f"Expected 1 to {MOST_IMAGES} images, each {N_PIXELS} numbers from 0 to 1."
            )
        return torch.tensor(self.images)


def create_app(folder: Path) -> FastAPI:
    """Serve the model and the calibration in a folder."""
    path = folder / "calibration.pt"
    model = network()
    model.load_state_dict(torch.load(folder / "weights.pt"))
    log = Log(folder / "log.sqlite")
    recalibrating = threading.Lock()
    app = FastAPI()
    app.state.in_service = InService(path, model)

    @app.exception_handler(RequestValidationError)
    def refuse(_: Any, error: RequestValidationError) -> JSONResponse:
        # FastAPI's own reply repeats the input, which fails if that holds NaN.
        return JSONResponse({"detail": [problem["msg"] for problem in error.errors()]}, 422)

    @app.post("/predict")
    def predict(request: Request) -> list[dict[str, Any]]:
        with torch.no_grad():
            outputs = model(request.as_tensor())
        ids = log.add(outputs)  # raw, before any calibrator
        records = app.state.in_service.records(outputs)
        return [{"id": sample, **record} for sample, record in zip(ids, records, strict=True)]

    @app.post("/labels")
    def take_labels(labels: dict[int, str]) -> None:
        if not set(labels.values()) <= set(NAMES):
            raise HTTPException(422, f"Each label must be one of {NAMES}.")
        log.label(labels)

    @app.post("/recalibrate")
    def recalibrate() -> dict[str, Any]:
        with recalibrating:
            outputs, labels = log.latest_labelled()
            if len(labels) < FEWEST_LABELS:
                raise HTTPException(409, f"Got {len(labels)} labels; expected {FEWEST_LABELS}.")
            # The wrapper in service is never fitted: other threads are using it.
            opened = cp.ConformalModel.load_calibration(path)
            opened.fit(outputs, labels, progress=False)
            opened.save_calibration(path, notes={"samples": "the server's log"})
            app.state.in_service = InService(path, model)  # a request gets the old or the new
        return info()

    @app.get("/info")
    def info() -> dict[str, Any]:
        wrapped = app.state.in_service.wrapped
        return {**wrapped.info, "drift_alarm": wrapped.drift.alarm, "drift": wrapped.drift.reason}

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=Path("outputs/server"))
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    if not (options.folder / "weights.pt").exists():
        prepare(options.folder)
    uvicorn.run(create_app(options.folder), host="127.0.0.1", port=options.port)
