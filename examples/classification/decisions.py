"""Comparing methods, abstaining and watching drift.

This compares conformal methods on a trained image classifier, lets it abstain, and sets a threshold
for flagging one class. It then uses a drift monitor to detect changed images.

python -m examples.classification.decisions

It draws outputs/risk_coverage.png.
"""

from pathlib import Path

import torch
from torch import nn

import torchcp_lite as cp
from examples.classification.image_classifier import small_cnn
from examples.common.image_data import digit_rows
from torchcp_lite import metrics, plots
from torchcp_lite.report import collect_outputs, compare

torch.manual_seed(0)
out, names = Path("outputs"), list("0123456789")
images, labels = digit_rows()
train, choose, calibrate, test = torch.randperm(len(labels)).split([250, 400, 750, 397])
net = small_cnn(10)
optimizer = torch.optim.Adam(net.parameters(), 3e-3)
for _ in range(30):
    for rows in train.split(32):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(images[rows]), labels[rows]).backward()
        optimizer.step()
net.requires_grad_(False)
held_out, x, y = [(images[calibrate], labels[calibrate])], images[test], labels[test]

print("1. Which method? Chosen on samples of its own, so that the guarantee stays exact.\n")
outputs = collect_outputs(net, [(images[choose], labels[choose])])
comparison = compare(*outputs, class_names=names, repeats=5)
comparison.save(out / "comparison.html")
print(comparison)

print("\n2. When to abstain? At most 3% of what is accepted may be wrong.")
selective = cp.ConformalModel(net, cp.SelectivePrediction(0.03)).fit(held_out, progress=False)
answer = selective(x)
wrong = (answer["probs"].argmax(1) != y).float()
accepted = answer["accepted"]
print(f"accepted {accepted.float().mean():.3f}, error {wrong[accepted].mean():.3f}")
plots.plot_risk_coverage(answer["probs"], y, alpha=0.03).figure.savefig(out / "risk_coverage.png")

print("\n3. Where to put the threshold? At least 90% of the eights must be flagged.")
eights = cp.to_logits(net(images).softmax(1)[:, 8])
flagged = cp.OperatingPoint(recall=0.9).fit(eights[calibrate], labels[calibrate] == 8)(eights[test])
print(f"recall {flagged[y == 8].float().mean():.3f}, flagged {flagged.float().mean():.3f}")

print("\n4. Has the guarantee lapsed? The monitor sees no labels.")
served = cp.ConformalModel(net, cp.SplitConformal(cp.LAC(), alpha=0.1), drift=cp.DriftMonitor())
served.fit(held_out, progress=False)
for name, batch in {"usual": x, "shifted": x.roll(2, 3)}.items():
    answer = served(batch)
    reason = served.drift.update(answer).reason or "No alarm."
    print(f"{name} images: coverage {metrics.coverage(answer['sets'], y):.3f}. {reason}")
    ax = plots.plot_image_sets(batch, answer["sets"], y, class_names=names, max_images=16)
    ax.figure.savefig(out / f"{name}_sets.png")
plots.plot_drift(served.drift).figure.savefig(out / "drift_evidence.png")
print(f"\nThe page and the pictures are in {out}/")
