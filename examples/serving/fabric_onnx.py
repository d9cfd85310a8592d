"""From Lightning Fabric to onnxruntime.

An image classifier is trained and calibrated in several processes. Its BatchNorm layers are then
fused into its convolutions, and onnxruntime serves it with the same coverage.

pip install ".[examples,onnx]"
python -m examples.serving.fabric_onnx --devices 2

It draws outputs/fabric_onnx.png. It downloads ResNet-18's weights, 47 MB.
"""

import argparse
from pathlib import Path

import lightning as L
import onnxruntime
import timm
import torch
from torch.fx.experimental.optimization import fuse
from torch.nn.functional import cross_entropy, interpolate
from torch.utils.data import DataLoader, TensorDataset

import torchcp_lite as cp
from examples.common.image_data import digit_rows, split

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="resnet18.a1_in1k")
parser.add_argument("--offline", action="store_true", help="use random weights")
parser.add_argument("--devices", type=int, default=1)
parser.add_argument("--epochs", type=int, default=8)
parser.add_argument("--output", type=Path, default=Path("outputs/digits.onnx"))
args = parser.parse_args()

fabric = L.Fabric(devices=args.devices)
fabric.launch()
torch.manual_seed(0)
images, labels = digit_rows()
parts = split(TensorDataset(interpolate(images, size=64, mode="bilinear"), labels), 0.2, 0.4, 0.4)
train, held_out, test = fabric.setup_dataloaders(
    DataLoader(parts[0], 16, shuffle=True, drop_last=True), *(DataLoader(p, 64) for p in parts[1:])
)

net = timm.create_model(args.model, pretrained=not args.offline, in_chans=1, num_classes=10)
model, optimizer = fabric.setup(net, torch.optim.AdamW(net.parameters(), lr=3e-3))
for _ in range(args.epochs):
    for x, y in train:
        optimizer.zero_grad()
        fabric.backward(cross_entropy(model(x), y))
        optimizer.step()

# Each rank reads its share of the loaders, and all end with the same threshold and metrics.
rule = cp.SplitConformal(cp.LAC(), alpha=0.05)
wrapped = cp.ConformalModel(model, rule, calibrator=cp.TemperatureScaling()).fit(held_out)
metrics = wrapped.evaluate(test)
fabric.print(
    f"under Fabric: accuracy {metrics['accuracy']:.3f}, coverage {metrics['coverage']:.3f}"
)

if fabric.is_global_zero:
    x, y = parts[2][:]
    fused = wrapped.convert(lambda model: fuse(model.module), x[:32].to(fabric.device))
    args.output.parent.mkdir(parents=True, exist_ok=True)
    fused.to_onnx(args.output, x[:2].to(fabric.device))

    (sets,) = onnxruntime.InferenceSession(args.output).run(["sets"], {"x": x.numpy()})
    coverage, size = cp.metrics.coverage(sets, y), cp.metrics.set_size(sets)
    print(f"in onnxruntime: coverage {coverage:.3f} (target 0.95), set size {size:.2f}")
    ax = cp.plots.plot_image_sets(x, sets, y, max_images=16)
    ax.figure.savefig(args.output.with_name("fabric_onnx.png"), dpi=110)
