"""Run under torchrun by test_training_loops.py: loops other than a Trainer's, on two ranks."""

import copy
import gc
import os
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, TensorDataset

import torchcp_lite as cp
from tests.support.data import class_rows
from tests.support.processes.ddp_run import log_errors_by_rank
from tests.support.token_models import collate, gpt2, sequences

DATA = TensorDataset(*class_rows(101, 5))  # odd, so that two ranks need padding
NAMED = [{"features": x, "labels": y} for x, y in DATA]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))

    def forward(self, features):
        return self.body(features)


class Stream(IterableDataset):
    def __init__(self, start=0, step=1):
        self.indices = range(start, len(DATA), step)

    def __iter__(self):
        return (DATA[index] for index in self.indices)


class Shuffled(IterableDataset):
    def __iter__(self):
        order = np.random.default_rng(os.getpid()).permutation(len(DATA))  # each rank has its own
        return (DATA[index] for index in order)


def language_model():
    torch.manual_seed(0)
    return gpt2(), sequences("gpt2", 41)


def wrap(model):
    return cp.ConformalModel(model, cp.SplitConformal(cp.LAC(), alpha=0.2))


def wrap_tokens(model):
    return cp.ConformalModel(model, cp.RiskControl(cp.LAC(), cp.miscoverage_rate), class_axis=-1)


def outcome(wrapped, loader, **options):
    wrapped.fit(loader, progress=False, **options)
    metrics = wrapped.evaluate(loader, progress=False, **options)
    return {"threshold": float(wrapped.rule.threshold), **metrics}


def refusal(work):
    try:
        work()
    except ValueError as error:
        return str(error)
    return ""


def train_step(model, rank):
    model(DATA.tensors[0][rank::2]).sum().backward()  # each rank's BatchNorm sees its own half


def plain_loops(rank):
    def sampled(data, **options):
        return DataLoader(data, 8, sampler=DistributedSampler(data, **options))

    model, own = DistributedDataParallel(Net()), range(rank, len(DATA), 2)
    found = {
        "ddp": outcome(wrap(model), sampled(NAMED)),
        "told": outcome(wrap(model), DataLoader(DATA, 8, sampler=own), sharded=True),
        "own data set": outcome(wrap(model), DataLoader(Subset(DATA, own), 8), sharded=True),
        "own list": outcome(wrap(model), [DATA[list(own)]], sharded=True),
        "own stream": outcome(wrap(model), DataLoader(Stream(rank, 2), 8), sharded=True),
        "told wrongly": outcome(wrap(model), DataLoader(DATA, 8), sharded=True),
        "each alone": outcome(wrap(model), DataLoader(DATA, 8)),
    }
    divided = Net()
    fully_shard(divided.body[0], mesh=(mesh := init_device_mesh("cpu", (2,))))
    fully_shard(divided, mesh=mesh)
    found["fsdp"] = outcome(wrap(divided), DataLoader(DATA, 50, sampler=DistributedSampler(DATA)))
    found["fsdp, whole loader"] = outcome(wrap(divided), DataLoader(DATA, 40))

    train_step(model, rank)
    extras = {}
    if rank == 0:  # the other rank is waiting in the next step by now
        extras["trained"] = copy.deepcopy(model.module.state_dict())
        extras["alone"] = outcome(wrap(model), DataLoader(DATA, 8))
        extras["alone, stream"] = outcome(wrap(model), DataLoader(Stream(), 8))
        outcome(wrap(model), sampled(DATA), sharded=False)
    train_step(model, rank)
    wrapped = cp.ConformalModel(model, cp.SplitConformal(cp.APS()), calibrator=cp.PlattScaling())
    extras["learnt"] = outcome(wrapped, sampled(DATA))
    extras["trained twice"] = model.module.state_dict()
    last = cp.LastLayerModel(Net()).fit(sampled(regression_data()), progress=False)
    extras["last layer"] = last(DATA.tensors[0][:3])["intervals"]

    other = Net()
    other.body[2].bias.data += rank
    extras["other weights"] = refusal(lambda: wrap(other).fit(sampled(DATA)))
    parallel = parallelize_module(Net(), mesh, {"body.0": ColwiseParallel()})
    extras["tensor parallel"] = refusal(lambda: wrap(parallel).fit(sampled(DATA)))
    return found, extras


def regression_data():
    return TensorDataset(DATA.tensors[0], DATA.tensors[0].sum(dim=1).sin())


def under_fabric():
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    model = fabric.setup(Net())
    plain, shuffled = fabric.setup_dataloaders(DataLoader(NAMED, 8), DataLoader(DATA, 8, True))
    return {"fabric": outcome(wrap(model), plain), "shuffled": outcome(wrap(model), shuffled)}


def under_accelerate():
    from accelerate import Accelerator
    from accelerate.data_loader import prepare_data_loader

    accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(Net())
    loaders = {
        "accelerate": accelerator.prepare(DataLoader(NAMED, 8)),
        "accelerate, shuffled": accelerator.prepare(DataLoader(DATA, 8, shuffle=True)),
        "dispatched": accelerator.prepare(DataLoader(Stream(), 8)),
        "dispatched, shuffled": accelerator.prepare(DataLoader(Shuffled(), 8)),
        "stream": prepare_data_loader(DataLoader(Stream(), 8), dispatch_batches=False),
        "split": prepare_data_loader(DataLoader(DATA, 8), split_batches=True),
    }
    return {name: outcome(wrap(model), loader) for name, loader in loaders.items()}


def under_the_hf_trainer(folder):
    from transformers import Trainer, TrainingArguments

    model, texts = language_model()
    arguments = TrainingArguments(folder, use_cpu=True, report_to=[], remove_unused_columns=False)
    trainer = Trainer(model, arguments, collate, eval_dataset=texts)
    assert len(trainer.get_eval_dataloader()) == 3  # half of the six batches
    return outcome(wrap_tokens(model), trainer.get_eval_dataloader())


def main(folder):
    log_errors_by_rank(folder)
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    found, extras = plain_loops(rank)
    found |= under_fabric() | under_accelerate()
    extras["hf"] = under_the_hf_trainer(folder)
    torch.save({"found": found, **extras}, folder / f"results-{rank}.pt")
    dist.barrier()


if __name__ == "__main__":
    gc.freeze()
    main(Path(sys.argv[1]))
