"""Imports point one way, each kind of knowledge has one owner, and serving stays light."""

import ast
import graphlib
import importlib.util
import itertools
import re
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.data import DataLoader

import torchcp_lite as cp
from torchcp_lite._torch import private as torch_private
from torchcp_lite.callbacks import lightning_private

from .support.modules import Classifier, Data, quiet_trainer

PACKAGE = Path(__file__).parent.parent / "torchcp_lite"
#: Each imports only from those before it. docs/development.md lists them in this order.
LAYERS = [
    *("_version", "_errors", "_torch", "_math", "_inputs", "_tasks", "_storage"),
    *("calibration", "scores", "heads", "metrics", "conformal", "resampling"),
    *("_fit", "_data", "_model", "_running", "_binding"),
    *("wrappers", "hf", "plots", "report", "callbacks"),
]
ENGINE = ("_fit", "_data", "_model", "_running", "_binding", "wrappers", "callbacks")
FOLDERS = sorted(path.parent for path in PACKAGE.rglob("__init__.py"))


def imports(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imports_among_members(folder):
    """For each file or subfolder of a folder, the others of them that it imports."""
    prefix = ".".join(folder.relative_to(PACKAGE.parent).parts) + "."
    graph = {}
    for path in folder.rglob("*.py"):
        member = path.relative_to(folder).parts[0].removesuffix(".py")
        inside = [name.removeprefix(prefix) for name in imports(path) if name.startswith(prefix)]
        graph.setdefault(member, set()).update(name.split(".")[0] for name in inside)
    del graph["__init__"]
    return {member: imported - {member} for member, imported in graph.items()}


def test_each_layer_imports_only_from_those_before_it():
    graph = imports_among_members(PACKAGE)
    assert set(graph) == set(LAYERS)
    for place, layer in enumerate(LAYERS):
        assert graph[layer] <= set(LAYERS[:place]), layer


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_the_members_of_a_folder_import_each_other_in_no_cycle(folder):
    graph = imports_among_members(folder)
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)


def test_only_the_callbacks_import_lightning():
    for path in sources("callbacks"):
        packages = {name.split(".")[0] for name in imports(path)}
        assert not {"lightning", "pytorch_lightning"} & packages, path


def test_the_page_for_developers_lists_the_layers_in_their_order():
    page = (PACKAGE.parent / "docs/development.md").read_text(encoding="utf-8")
    assert re.findall(r"^\| `(\w+)(?:/|\.py)` \|", page, re.MULTILINE) == LAYERS


def test_fit_metadata_is_read_by_its_owner_alone():
    readers, own = set(), ("self", "now", "draft")  # the last two are copies of self
    for path in sources("_storage"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if getattr(node, "attr", "") == "fit_metadata" and ast.unparse(node.value) not in own:
                readers.add(path.relative_to(PACKAGE).as_posix())
    # The record of the model's calls is saved within a pipeline's metadata.
    assert readers == {"_running/calls.py"}


def test_a_plain_fit_reaches_the_model_without_doubling_back():
    stacks = []
    model = nn.Linear(3, 3)
    model.register_forward_pre_hook(lambda *_: stacks.append(traceback.extract_stack()))
    batch = torch.linspace(-3, 3, 90).view(30, 3), torch.arange(30) % 3
    cp.ConformalModel(model, cp.SplitConformal(cp.LAC())).fit([batch] * 4, progress=False)
    frames = [frame for frame in stacks[-1] if PACKAGE in Path(frame.filename).parents]
    files = [file for file, _ in itertools.groupby(frame.filename for frame in frames)]
    assert len(files) == len(set(files))
    page = (PACKAGE.parent / "docs/development.md").read_text(encoding="utf-8")
    drawn = page.split("```text")[1].split("```")[0]
    steps = re.findall(r"^ *\d+ (?:\w+\.)?(\w+) +(\S+\.py)", drawn, re.MULTILINE)
    assert steps == [(f.name, Path(f.filename).relative_to(PACKAGE).as_posix()) for f in frames]


def test_nothing_heavy_loads_until_its_first_use():
    code = """
import sys, torchcp_lite as cp
from torchcp_lite import *
lightning = {"lightning", "pytorch_lightning"}
print(*sys.modules, *dir(cp))
name = cp.metrics.Coverage.__name__
import torchcp_lite._fit.evaluation
print(name, bool(lightning & {*sys.modules}), hasattr(cp, "metric"))
print(cp.plots.__name__, cp.report.compare.__name__, cp.callbacks.ConformalCallback.__name__)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent, text=True)
    first, *later = printed.splitlines()
    assert {"torchcp_lite.wrappers", "callbacks"} <= (names := set(first.split()))
    assert not {"lightning", "pytorch_lightning", "torchmetrics", "matplotlib", "scipy"} & names
    assert not {"transformers", "accelerate"} & names
    assert later == ["Coverage False False", "torchcp_lite.plots compare ConformalCallback"]


def sources(*but):
    return [
        p for p in PACKAGE.rglob("*.py") if not {p.stem, *p.relative_to(PACKAGE).parts} & set(but)
    ]


def test_only_scores_and_rules_ask_for_the_type_of_a_score_or_a_rule():
    kinds = {*cp.scores.__all__, "Rule", "SplitConformal", "RiskControl", "AdaptiveConformal"}
    for path in sources("scores", "conformal"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            asks = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "isinstance"
            if asks or isinstance(node, ast.Compare):
                assert not kinds & {getattr(part, "id", "") for part in ast.walk(node)}, path


def test_the_engine_leaves_ignore_index_and_multilabel_to_the_task():
    readers = {
        path.stem
        for path in sources()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if path.relative_to(PACKAGE).parts[0] in ENGINE
        and getattr(node, "attr", "") in ("ignore_index", "multilabel")
    }
    # They make the task from the parts, compare the parts' tasks, and read a user's loss.
    assert readers == {"pipeline", "parts", "targets"}


def test_private_names_of_other_packages_are_read_in_their_own_modules():
    trees = [ast.parse(p.read_text("utf-8")) for p in sources("private", "lightning_private")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {
        getattr(node, "attr", None) or getattr(node, "id", None)
        for node in nodes
        if isinstance(getattr(node, "ctx", None), ast.Store)
    }
    read = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    # A named tuple's methods, and those that torchmetrics and transformers offer to subclasses.
    documented = {"_replace", "_asdict", "_plot", "_sanitize_parameters"}
    assert {name for name in read - ours if name[0] == "_" and name[:2] != "__"} <= documented


def test_the_private_names_of_torch_exist():
    layer = nn.BatchNorm1d(2)
    layer.register_buffer("cache", torch.zeros(1), persistent=False)
    handle = layer.register_load_state_dict_post_hook(print)
    assert torch_private.children(nn.Sequential(layer)) == {"0": layer}
    assert list(torch_private.parameters(layer)) == ["weight", "bias"]
    assert torch_private.buffers(layer)["cache"] is layer.cache
    assert torch_private.unsaved_buffers(layer) == {"cache"}
    assert torch_private.load_hooks(layer) == {handle.id: print}
    assert torch_private.write_count(torch.zeros(1).add_(1)) == 1
    compiled = torch.compile(layer, backend="eager")
    assert torch_private.uncompiled(compiled) is layer
    assert torch_private.is_compiled(compiled)
    assert [*map(torch_private.plain_name, compiled.state_dict())] == [*layer.state_dict()]
    assert not torch_private.is_compiled(layer)
    layer.compile(backend="eager")
    assert torch_private.is_compiled(layer)
    assert isinstance(layer._forward_pre_hooks, dict)
    assert not torch_private.has_output_hooks(layer)
    holder = type("Holder", (nn.Module,), {"get_extra_state": lambda self: 1})()
    assert [*nn.Sequential(holder).state_dict()] == ["0" + torch_private.EXTRA_STATE]
    with torch.overrides.BaseTorchFunctionMode() as mode, torch_private.mode_suspended(mode):
        assert not torch.overrides.has_torch_function((layer.weight,))
    with FakeTensorMode(), torch_private.outside_export():
        assert torch.ones(1).tolist() == [1]
    assert DataLoader([0])._iterator is None
    ours = torch_private.constant_when_compiled(lambda: 0)
    assert vars(ours).items() <= vars(torch.compiler.assume_constant_result(lambda: 0)).items()


def test_the_private_names_of_lightning_exist():
    class Doubling(Data):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return [2 * batch[0], batch[1]]

    model, data, trainer = Classifier(), Doubling(), quiet_trainer()
    trainer.fit(model, datamodule=data)
    for find in (lightning_private.training_source, lightning_private.validation_source):
        assert find(trainer).is_defined()
        assert find(trainer).instance is data
        assert isinstance(find(trainer).dataloader(), DataLoader)
    trainer.test(model, datamodule=data, verbose=False)
    trainer.testing = True
    assert lightning_private.running_loaders(trainer) == [trainer.test_dataloaders]
    assert not lightning_private.merges_batches(trainer)
    assert lightning_private.before_batch_transfer(model, [1, 1], 0) == [2, 1]
    assert not lightning_private.ends_with_the_call(trainer)
    assert lightning_private.ends_with_the_call(quiet_trainer(strategy="ddp_spawn", devices=2))
