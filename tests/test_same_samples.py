"""A calibration set holds each sample once, and none that training has seen."""

import copy
import os
import random
from unittest import mock

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.functional import one_hot
from torch.utils.data import (
    DataLoader,
    Dataset,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
    random_split,
)

import torchcp_lite as cp
from torchcp_lite._data.digests import excess_shared
from torchcp_lite._data.shares import planned_shard
from torchcp_lite.callbacks import ConformalCallback

from . import token_models
from .data import loader, seeded
from .modules import Classifier, Data, class_rows, classifier_net, quiet_trainer
from .test_callbacks import Stream, lac
from .test_tokens import OwnLoss, risk
from .test_wrappers import conformal

pytestmark = pytest.mark.filterwarnings("ignore:The model is no better")
X, Y = class_rows(1000, 7)
ALL, TEST = TensorDataset(X, Y), loader(*class_rows(40, 8))


class Augmented(Dataset):
    def __init__(self, data, chance=0.5):
        self.data, self.chance = data, chance

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x, y = self.data[index]
        return x.flip(0) if random.random() < self.chance else x, y


class Splitting(L.LightningDataModule):
    """``split`` gives the training set and the calibration set."""

    train = held_out = None

    def __init__(self, split, when="fit"):
        super().__init__()
        self.split, self.when = split, when

    def setup(self, stage):
        if self.when in (stage, "always") or (self.when == "once" and self.train is None):
            self.train, self.held_out = self.split()

    def train_dataloader(self):
        return DataLoader(self.train, 100, shuffle=True)

    def calibration_dataloader(self):
        return DataLoader(self.held_out, 100)

    def test_dataloader(self):
        return TEST


def unseeded():
    return random_split(ALL, [700, 300])


def copies():
    return [
        TensorDataset(X[part], Y[part]) for part in np.split(np.random.permutation(1000), [700])
    ]


def copies_with_augmented_training():
    train, held_out = copies()
    return Augmented(train, 1), held_out


def scaled_by_the_training_set():
    train, held_out = (part.tensors for part in copies())
    return [
        TensorDataset((x - train[0].mean(0)) / train[0].std(0), y) for x, y in (train, held_out)
    ]


def only_the_held_out_pool_at_random():
    return Subset(ALL, range(600)), random_split(Subset(ALL, range(600, 1000)), [300, 100])[0]


def seeded_there():
    return random_split(ALL, [700, 300], generator=seeded(1))


def simulated():
    return random_split(TensorDataset(torch.randn(1000, 4), Y), [700, 300])


def in_another_order():
    order = 700 + torch.randperm(300)
    return Subset(ALL, range(700)), TensorDataset(X[order], Y[order])


def trained(data, folder, *callbacks):
    trainer = quiet_trainer(*callbacks, saver := ModelCheckpoint(folder))
    trainer.fit(Classifier(), datamodule=data)
    return saver.best_model_path


@pytest.mark.parametrize("when", ["fit", "always"])
@pytest.mark.parametrize(
    "split", [unseeded, copies, copies_with_augmented_training, scaled_by_the_training_set]
)
@pytest.mark.parametrize("with_callback", [False, True])
def test_a_split_that_setup_draws_anew_is_refused(split, when, with_callback, tmp_path):
    path = trained(Splitting(split, when), tmp_path, *[lac()] * with_callback)
    data = Splitting(split, when)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"drawn it anew.*check_data=False"):
            quiet_trainer(lac(recalibrate=True)).test(Classifier(), data, ckpt_path=path)
    trainer = quiet_trainer(lac(), max_epochs=2)
    with pytest.raises(ValueError, match="drawn it anew"):
        trainer.fit(Classifier(), Splitting(split, when), ckpt_path=path)
    assert trainer.global_step == 7
    settled = [lac(recalibrate=True, check_data=False), lac(dataloader=Data().val_dataloader())]
    for callback in settled + [lac()] * with_callback:
        quiet_trainer(callback).test(Classifier(), data, ckpt_path=path, verbose=False)
        assert callback.rule.fitted


@pytest.mark.parametrize("split", [unseeded, copies])
def test_a_checkpoint_shows_a_new_split_also_where_setup_works_only_once(split, tmp_path):
    path = trained(data := Splitting(split, "once"), tmp_path, lac())
    quiet_trainer(lac(recalibrate=True)).test(Classifier(), data, ckpt_path=path, verbose=False)
    with pytest.raises(ValueError, match="drawn it anew"):
        quiet_trainer(lac(), max_epochs=2).fit(
            Classifier(), Splitting(split, "once"), ckpt_path=path
        )


def test_a_checkpoint_shows_a_new_split_in_the_modules_own_setup(tmp_path):
    class OwnData(Classifier):
        def setup(self, stage):
            self.parts = unseeded()

        def train_dataloader(self):
            return DataLoader(self.parts[0], 100)

        def calibration_dataloader(self):
            return DataLoader(self.parts[1], 100)

    quiet_trainer(lac(), saver := ModelCheckpoint(tmp_path)).fit(OwnData())
    with pytest.raises(ValueError, match="drawn it anew"):
        quiet_trainer(lac(), max_epochs=2).fit(OwnData(), ckpt_path=saver.best_model_path)


@pytest.mark.parametrize(
    "split", [seeded_there, simulated, in_another_order, only_the_held_out_pool_at_random]
)
@pytest.mark.parametrize("with_callback", [False, True])
def test_a_seeded_split_and_new_data_go_on(split, with_callback, tmp_path):
    first = Splitting(unseeded if split is simulated else split)
    path, callback = trained(first, tmp_path, *[lac()] * with_callback), lac(recalibrate=True)
    quiet_trainer(callback).test(Classifier(), Splitting(split), ckpt_path=path, verbose=False)
    quiet_trainer(callback, max_epochs=2).fit(Classifier(), Splitting(split), ckpt_path=path)
    assert callback.rule.fit_metadata["rows"] == 300


def test_a_global_seed_that_gives_the_same_split_again_goes_on(tmp_path):
    torch.manual_seed(5)
    path = trained(Splitting(unseeded), tmp_path, lac())
    torch.manual_seed(5)
    trainer = quiet_trainer(lac(), max_epochs=2)
    trainer.fit(Classifier(), Splitting(unseeded), ckpt_path=path)
    assert trainer.global_step == 14


@pytest.mark.parametrize("when", ["fit", "always"])
def test_within_one_process_the_samples_of_the_fit_are_used_again(when):
    model, data, callback = Classifier(), Splitting(unseeded, when), lac(recalibrate=True)
    (trainer := quiet_trainer(callback)).fit(model, data)
    threshold, held_out = callback.rule.threshold, data.held_out
    trainer.test(model, data, verbose=False)
    assert callback.rule.threshold == threshold
    assert (data.held_out is held_out) == (when == "fit")


def test_a_split_from_a_fit_without_the_callback_goes_on():
    model, data, callback = Classifier(), Splitting(unseeded), lac()
    quiet_trainer().fit(model, data)
    quiet_trainer(callback).test(model, data, verbose=False)
    assert callback.rule.fitted


def test_a_checkpoint_holds_no_input(tmp_path):
    stored = torch.load(trained(Splitting(seeded_there), tmp_path, lac()))["torchcp_lite/samples"]
    assert [len(part) for part in stored["conformal"]] == [len("[(1000, 300)]"), 64, 64, 64]


class Doubling(Classifier):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [2 * batch[0], batch[1]]


TRAINING = DataLoader(Subset(ALL, range(800)), 50, shuffle=True)
SEEN = {
    "the same loader": TRAINING,
    "one index": DataLoader(Subset(ALL, range(799, 1000)), 50),
    "a sampler": DataLoader(ALL, 50, sampler=range(700, 1000)),
    "a copy": loader(X[:200].clone(), Y[:200]),
    "a third, at the end of a copy": loader(X[700:].flip(0), Y[700:].flip(0)),
    "a list of batches": [(X[:200], Y[:200])],
    "a stream": DataLoader(Stream(X[:200], Y[:200]), 50),
}


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
@pytest.mark.parametrize("name", SEEN)
def test_training_samples_are_refused_within_the_first_epoch(name, precision):
    trainer = quiet_trainer(lac(dataloader=SEEN[name]), max_epochs=3, precision=precision)
    with pytest.raises(ValueError, match=r"also training samples.*check_data=False"):
        trainer.fit(Doubling(), TRAINING)
    assert trainer.global_step <= (0 if name in list(SEEN)[:3] else 16)
    quiet_trainer(lac(dataloader=SEEN[name], check_data=False)).fit(Doubling(), TRAINING)


def test_sequences_are_known_however_they_are_padded():
    rows = token_models.sequences("tagger", 200)
    held_out = token_models.batches(copy.deepcopy(rows[::-2]), 16)
    trainer = quiet_trainer(ConformalCallback(risk(), dataloader=held_out, class_axis=-1))
    with pytest.raises(ValueError, match="also training samples"):
        trainer.fit(OwnLoss("tagger"), token_models.batches(rows, 10))


@pytest.mark.parametrize("distinct", [10, 300, 3000, 30_000])
def test_natural_duplicates_are_no_overlap_and_a_real_one_is_measured(distinct):
    random = np.random.default_rng(distinct)
    draws = [random.integers(distinct, size=1200) for _ in range(300)]
    assert not any(excess_shared(draw[:200], draw[200:]) for draw in draws)  # each by 1 in 1e5
    unique = distinct + np.arange(100)
    leaked = excess_shared(np.r_[draws[0][:100], unique], np.r_[draws[0][200:], unique])
    # The natural pairs, 250 at most, add a binomial error with a standard deviation below 10.
    assert leaked == pytest.approx(100, abs=45)


def test_the_same_inputs_with_new_labels_are_new_samples():
    quiet_trainer(callback := lac(dataloader=loader(X[:200], Y[200:400]))).fit(
        Classifier(), TRAINING
    )
    assert callback.rule.fitted


def test_check_data_false_lets_a_loader_repeat_samples():
    rows = DataLoader(ALL, 50, sampler=WeightedRandomSampler(1.0 + Y, 1000))
    with pytest.raises(ValueError, match=r"repeats samples.*check_data=False"):
        conformal(classifier_net()).fit(rows)
    assert conformal(classifier_net()).fit(rows, check_data=False).fitted


@pytest.mark.parametrize("workers", [0, 2])
def test_random_augmentation_is_warned_of_once(workers, tmp_path):
    rows = DataLoader(Augmented(ALL), 500, num_workers=workers)
    with pytest.warns(cp.CalibrationWarning, match="differs between two fetches"):
        conformal(classifier_net()).fit(rows)
    conformal(classifier_net()).fit(rows, check_data=False)
    saver = ModelCheckpoint(tmp_path, save_top_k=-1)
    with pytest.warns(cp.CalibrationWarning, match="two fetches") as caught:
        quiet_trainer(lac(dataloader=rows), saver, max_epochs=2).fit(
            Classifier(), datamodule=Data()
        )
    assert sum(warning.category is cp.CalibrationWarning for warning in caught) == 1


@pytest.mark.parametrize(
    "shares",
    [
        [list(range(600, 1000, 2)), list(range(601, 1000, 2))],
        [[0, 1, 2, 3], [4, 5, 6, 6]],
        [[5, 1, 3], [2, 5, 4], [0, 6, 1]],
        [[3], []],
    ],
)
def test_the_ranks_together_load_what_their_samplers_name_once_each(shares):
    plans = [[share[start : start + 3] for start in range(0, len(share), 3)] for share in shares]
    rows, found = DataLoader(range(1000), 3), []
    for rank in range(len(shares)):
        shard = planned_shard(rows, 0, plans, rank, None)
        for place, batch in enumerate(shard.batches):
            found += zip(
                shard.numbers_of(place, 0, len(batch)).tolist(), batch.tolist(), strict=True
            )
    assert sorted(found) == list(enumerate(sorted(set().union(*shares))))


@pytest.mark.parametrize(("period", "last"), [(1, 3), (2, 2)])
def test_loaders_that_are_reloaded_are_calibrated_on_as_they_were_last(period, last):
    class Growing(Data):
        def calibration_dataloader(self):
            return loader([1, 2, 3, 4][self.trainer.current_epoch] * X, Y)

    model, callback = Classifier(), lac()
    trainer = quiet_trainer(callback, max_epochs=4, reload_dataloaders_every_n_epochs=period)
    trainer.fit(model, datamodule=Growing())
    expected = conformal(model).fit(loader((last + 1) * X, Y))
    assert callback.rule.threshold == expected.rule.threshold


class InPlace(torch.utils.data.Sampler):
    def __init__(self):
        self.buckets, self.order = [list(range(350)), list(range(350, 700))], np.arange(2)

    def __len__(self):
        return 700

    def __iter__(self):
        np.random.shuffle(self.order)
        for bucket in self.order:
            random.shuffle(self.buckets[bucket])
            yield from self.buckets[bucket]


class OwnNoise(TensorDataset):
    def __init__(self):
        super().__init__(X, Y)
        own, self.generator = random.Random(0), np.random.default_rng(0)
        self.transforms = [lambda: own.random()]

    def __getitem__(self, index):
        noise = sum(transform() for transform in self.transforms) + self.generator.random()
        return X[index] + noise * (index < 700), Y[index]


def test_the_checks_leave_a_samplers_order_and_a_data_sets_own_generators_alone():
    def train(with_callback):
        L.seed_everything(0)
        model, data = Classifier(), OwnNoise()
        callback = lac(dataloader=DataLoader(data, 50, sampler=range(700, 1000)))
        trainer = quiet_trainer(*[callback] * with_callback, max_epochs=2)
        trainer.fit(model, DataLoader(data, 50, sampler=InPlace()))
        return model.state_dict()

    with mock.patch.dict(os.environ):
        torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def test_digests_decide_where_a_samplers_indices_cannot_be_listed():
    trainer = quiet_trainer(lac(dataloader=DataLoader(Subset(ALL, range(200)), 50)))
    with pytest.raises(ValueError, match="also training samples"):
        trainer.fit(Classifier(), DataLoader(ALL, 50, sampler=iter(range(1000))))


def test_the_trial_of_setup_leaves_the_data_alone():
    class Scaling(Data):
        def __init__(self):
            super().__init__()
            self.data = TensorDataset(X.clone(), Y)

        def setup(self, stage):
            self.data.tensors[0].div_(2)

    quiet_trainer(lac()).test(Classifier(), data := Scaling(), verbose=False)
    assert torch.equal(data.data.tensors[0], X / 2)


def test_a_subset_that_numbers_its_items_otherwise_is_read():
    class Halves(Subset):
        __getitems__ = None

        def __len__(self):
            return 2 * len(self.indices)

        def __getitem__(self, index):
            return ALL[index]

    wrapped = conformal(classifier_net()).fit(DataLoader(Halves(ALL, range(50)), 50))
    assert wrapped.rule.fit_metadata["rows"] == 100


def test_a_reload_that_brings_training_samples_costs_the_calibration():
    class Moving(Splitting):
        def train_dataloader(self):
            return DataLoader(Subset(ALL, range(700 + 100 * self.trainer.current_epoch)), 100)

    data = Moving(lambda: (None, Subset(ALL, range(700, 1000))))
    trainer = quiet_trainer(lac(), max_epochs=2, reload_dataloaders_every_n_epochs=1)
    with pytest.warns(cp.CalibrationWarning, match="Reloaded calibration samples"):
        trainer.fit(Classifier(), data)


class AugmentsInTraining(Classifier):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] + self.training * torch.randn_like(batch[0]), batch[1]]


class Transformed(Augmented):
    def __init__(self, data, chance):
        super().__init__(data, chance)
        self.transform = torch.flip


@pytest.mark.parametrize(
    ("module", "training", "held_out"),
    [
        (Classifier, TensorDataset(X, one_hot(Y).float()), TensorDataset(X[:200], Y[:200])),
        (Classifier, TensorDataset(X, Y, X.repeat(1, 2)), TensorDataset(X[:200], Y[:200])),
        (AugmentsInTraining, ALL, TensorDataset(X[:200], Y[:200])),
        (Classifier, Transformed(ALL, 1), Transformed(Subset(ALL, range(200)), 0)),
    ],
)
def test_training_samples_are_known_in_another_form(module, training, held_out):
    trainer = quiet_trainer(lac(dataloader=DataLoader(held_out, 50)))
    with pytest.raises(ValueError, match="also training samples"):
        trainer.fit(module(), DataLoader(training, 50, shuffle=True))


def test_a_test_compares_with_the_datamodules_training_indices():
    data = Splitting(lambda: (ALL, Subset(ALL, range(200))), "always")
    with pytest.raises(ValueError, match="also training samples"):
        quiet_trainer(lac()).test(Classifier(), data)


def test_a_hook_that_always_augments_is_warned_of_and_a_random_side_entry_is_not():
    class Noisy(Data):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [batch[0] + torch.randn_like(batch[0]), batch[1]]

    class Timed(TensorDataset):
        def __getitem__(self, index):
            return *super().__getitem__(index), random.random()

    with pytest.warns(cp.CalibrationWarning, match="two fetches"):
        quiet_trainer(lac()).fit(Classifier(), Noisy())
    assert conformal(classifier_net()).fit(DataLoader(Timed(X, Y), 500)).fitted
