"""Where a callback finds its calibration data, and how much of it is read."""

import itertools

import pytest
from torch.utils.data import DataLoader, IterableDataset

import torchcp_lite as cp
from tests.support.assertions import weak_model_is_allowed
from tests.support.callbacks import lac
from tests.support.data import Stream, class_rows, loader
from tests.support.modules import Classifier, Data, quiet_trainer
from torchcp_lite import metrics as m

pytestmark = weak_model_is_allowed


def test_the_order_of_data_sources():
    class Provider(Classifier):
        def calibration_dataloader(self):
            return loader(*class_rows(77, 5))

    def rows_used(callback, **data):
        quiet_trainer(callback).fit(Provider(), **data)
        return callback.rule.fit_metadata["rows"]

    assert rows_used(lac(dataloader=loader(*class_rows(33, 6))), datamodule=Data()) == 33
    assert rows_used(lac(), datamodule=Data()) == 201
    assert rows_used(lac(), train_dataloaders=Data().train_dataloader()) == 77


X, Y = class_rows(64, 0)


def test_limits_several_loaders_and_iterable_data_sets():
    model, callback = Classifier(), lac(dataloader=DataLoader(Stream(*class_rows(201, 2)), 32))
    trainer = quiet_trainer(
        callback, limit_train_batches=1, limit_val_batches=0, limit_test_batches=2
    )
    trainer.fit(model, datamodule=Data())
    assert callback.rule.fit_metadata["rows"] == 201
    rows = [class_rows(100, 7), class_rows(100, 8)]
    logged = trainer.test(
        model, [loader(*rows[0]), DataLoader(Stream(*rows[1]), 32)], verbose=False
    )
    for index, (x, y) in enumerate(rows):
        expected = m.coverage(callback.wrap(model)(x[:64])["sets"], y[:64])
        assert logged[index][f"conformal/coverage/dataloader_idx_{index}"] == expected


def test_a_modules_own_setup_is_never_run_again():
    class Building(Classifier):
        def setup(self, stage):
            if stage == "fit":
                raise AssertionError("this would rebuild the layers")

        def calibration_dataloader(self):
            return self.built_in_setup

    with pytest.raises(ValueError, match="every stage of the module's setup"):
        quiet_trainer(lac()).test(Building(), loader(X, Y))


def test_an_endless_validation_stream_keeps_the_trainers_limit():
    class Endless(IterableDataset):
        def __iter__(self):
            return itertools.cycle(zip(*class_rows(500, 1), strict=True))

    callback = lac()
    with pytest.warns(cp.CalibrationWarning, match="validation loader"):
        quiet_trainer(callback, limit_val_batches=5).fit(
            Classifier(), loader(X, Y), DataLoader(Endless(), 10)
        )
    assert callback.rule.fit_metadata["rows"] == 50
