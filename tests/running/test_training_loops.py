"""A wrapper under torchrun, FSDP2, Fabric, Accelerate and Hugging Face's Trainer."""

import contextlib
import itertools
import math

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

import torchcp_lite as cp
from tests.support.processes.launch import TORCHRUN, run_script
from tests.support.processes.loops_run import (
    DATA,
    Net,
    language_model,
    outcome,
    regression_data,
    wrap,
    wrap_tokens,
)
from tests.support.token_models import batches
from torchcp_lite._data.runtime import Runtime


@pytest.mark.slow
def test_two_processes_end_with_the_calibration_of_one(tmp_path):
    ranks = run_script("loops_run", tmp_path, launcher=TORCHRUN)
    whole = DataLoader(DATA, 8)
    assert len(ranks) == 2
    expected, (x, y) = outcome(wrap(Net()), whole), DATA.tensors
    scores = 1 - Net().eval()(x).softmax(dim=1)[range(101), y]
    assert expected["threshold"] == pytest.approx(scores.sort()[0][math.ceil(102 * 0.8) - 1].item())

    def trained(name):
        model = Net()
        model.load_state_dict(ranks[0][name])
        return model

    learning = cp.ConformalModel(
        trained("trained twice"), cp.SplitConformal(cp.APS()), calibrator=cp.PlattScaling()
    )
    model, texts = language_model()
    last = cp.LastLayerModel(Net()).fit(DataLoader(regression_data(), 8), progress=False)
    for results in ranks:
        assert len(results["found"]) == 17
        for name, found in results["found"].items():
            assert found == pytest.approx(expected, rel=1e-5), name
        assert results["learnt"] == pytest.approx(outcome(learning, whole), rel=1e-4)
        assert results["hf"] == pytest.approx(outcome(wrap_tokens(model), batches(texts)), rel=1e-4)
        torch.testing.assert_close(results["last layer"], last(x[:3])["intervals"])
        assert "different weights" in results["other weights"]
        assert "tensor parallelism" in results["tensor parallel"]
    for name in ("alone", "alone, stream"):
        assert ranks[0][name] == pytest.approx(outcome(wrap(trained("trained")), whole), rel=1e-5)


def test_the_checks_see_through_a_prepared_loader():
    from accelerate.data_loader import prepare_data_loader
    from lightning.fabric import Fabric

    repeating = DataLoader(DATA, 8, sampler=WeightedRandomSampler(torch.ones(101), 101))
    halved = prepare_data_loader(repeating, num_processes=2, process_index=0)
    for loader in (Fabric(accelerator="cpu").setup_dataloaders(repeating), halved):
        with pytest.raises(ValueError, match="repeats samples"):
            wrap(Net()).fit(loader)


@pytest.mark.parametrize("framework", ["fabric", "accelerate"])
def test_a_frameworks_mixed_precision_does_not_round_intervals(framework, monkeypatch):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, PartialState
    from lightning.fabric import Fabric

    model, x = torch.nn.Linear(4, 1), DATA.tensors[0]
    model.bias.data += 301
    data, rule = (
        [(x, model(x).detach() + 0.1 * torch.randn(101, 1))],
        cp.SplitConformal(cp.Residual()),
    )
    expected = (before := cp.ConformalModel(model, rule).fit(data))(x)
    if framework == "fabric":
        mixed = Fabric(accelerator="cpu", precision="bf16-mixed").setup(model)
    else:
        for state in (AcceleratorState, PartialState):  # they would outlive the test
            monkeypatch.setattr(state, "_shared_state", {})
        mixed = Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
    assert (mixed(x) - expected["prediction"]).abs().max() > 0.2
    torch.testing.assert_close(before(x), expected)
    torch.testing.assert_close(cp.ConformalModel(mixed, rule).fit(data)(x), expected)


@pytest.mark.parametrize("shuffle", [False, True, "by its sampler"])
@pytest.mark.parametrize("resumed", [False, True])
def test_a_stateful_loader_is_read_whole_and_keeps_its_place(shuffle, resumed):
    from torchdata.stateful_dataloader import StatefulDataLoader
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    def prepared():
        order = {"shuffle": shuffle, "generator": torch.Generator().manual_seed(0)}
        if shuffle == "by its sampler":
            order = {"sampler": StatefulDistributedSampler(DATA, 1, 0)}
        loader = StatefulDataLoader(DATA, 8, **order)
        if resumed:
            list(itertools.islice(loader, 11))
            loader.load_state_dict(loader.state_dict())
        if not resumed or shuffle == "by its sampler":
            loader.state_dict()
        return loader

    loader, expected = prepared(), outcome(wrap(Net()), DataLoader(DATA, 8))
    assert outcome(wrap(Net()), loader) == pytest.approx(expected, rel=1e-5)
    rest = list(loader)
    assert len(rest) == (2 if resumed else 13)
    torch.testing.assert_close(rest, list(prepared()))


class ByEpoch(IterableDataset):
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        order = torch.randperm(len(DATA), generator=torch.Generator().manual_seed(self.epoch))
        return (DATA[index] for index in order)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.filterwarnings("ignore:The model is no better")
def test_a_loader_that_counts_its_epochs_gives_two_equal_passes(stream):
    from accelerate.data_loader import prepare_data_loader

    def threshold(**options):
        rule = cp.SplitConformal(cp.LAC(), alpha=0.2)
        wrapped = cp.ConformalModel(Net(), rule, calibrator=cp.TemperatureScaling())
        return wrapped.fit(loader, progress=False, **options).rule.threshold

    if stream:
        counter = ByEpoch()
        loader = DataLoader(counter, 8)
    else:
        loader = prepare_data_loader(DataLoader(DATA, 8, True), use_seedable_sampler=True)
        counter = loader.get_sampler()
    assert threshold(max_values=120) == threshold(max_values=120)  # too few for one pass
    assert counter.epoch == 0


def test_collectives_and_the_guard_of_generators_use_the_models_gpu(monkeypatch):
    current, seen = [0], []

    @contextlib.contextmanager
    def device(chosen):
        current.append(chosen.index)
        yield
        current.pop()

    def gather(results, own):
        seen.append(current[-1])
        results[:] = own, own

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.distributed, "all_gather_object", gather)
    monkeypatch.setattr(torch.distributed, "broadcast_object_list", lambda *_: gather([], None))
    runtime = Runtime(torch.device("cuda", 1), rank=1, world_size=2)
    with runtime.failing_together():  # loaders are read within this
        assert current[-1] == 1
    runtime.broadcast(None)
    assert (seen, current) == ([1, 1], [0])
