"""Object detection: matching, both guarantees, the metrics, wrappers, callbacks and pictures."""

import contextlib
import copy
import io
import math
import pickle

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy import stats
from torchmetrics import MetricCollection
from torchvision import tv_tensors
from torchvision.ops import box_convert

import torchcp_lite as cp
from tests.support.assertions import assert_mean_between
from tests.support.data import seeded
from tests.support.detections import (
    Detector,
    Replay,
    batches,
    finders,
    numbered_images,
    object_scores,
    scenes,
    squares,
    tiny_fcos,
)
from tests.support.modules import quiet_trainer
from tests.support.paths import ROOT
from torchcp_lite.metrics import DetectionCalibrationError, DetectionRecall

FOUND, TRUTH = scenes(3000, 0)
SCORES = object_scores(FOUND, TRUTH)


def some(values, places):
    return [values[k] for k in places]


def missed_shares(threshold, scores=SCORES):
    return torch.stack([(own < threshold).double().mean() for own in scores if len(own)])


def one(boxes, labels, **others):
    return {"boxes": torch.tensor(boxes).float().reshape(-1, 4), "labels": labels, **others}


def crowded_scenes(n):
    """Boxes that overlap a lot, so that the order of matching matters, and some crowds."""
    generator = seeded(1)

    def boxes(count):
        start = 12 * torch.rand(count, 2, generator=generator)
        return torch.cat([start, start + 15 + 15 * torch.rand(count, 2, generator=generator)], 1)

    def draws(count):
        return torch.rand(count, generator=generator)

    found = [
        {"boxes": boxes(k % 11), "labels": draws(k % 11).round().long(), "scores": draws(k % 11)}
        for k in range(n)
    ]
    truth = [
        {
            "boxes": boxes(k % 7),
            "labels": draws(k % 7).round().long(),
            "iscrowd": draws(k % 7) < 0.2,
        }
        for k in range(n)
    ]
    return found, truth


def coco_outcomes(found, truth, iou):
    """By pycocotools: each image's found and counted objects, and each judged score's outcome."""

    def dataset(images):
        rows = [
            {key: values[k].tolist() for key, values in image.items()} | {"image_id": number}
            for number, image in enumerate(images)
            for k in range(len(image["boxes"]))
        ]
        for number, row in enumerate(rows, 1):
            box = box_convert(torch.tensor(row["boxes"]).double(), "xyxy", "xywh").tolist()
            row |= {"id": number, "bbox": box, "area": 1, "category_id": row["labels"]}
            row |= {"score": row.get("scores"), "iscrowd": int(row.get("iscrowd", 0))}
        coco, ids = COCO(), [{"id": k} for k in range(len(images))]
        coco.dataset = {"images": ids, "annotations": rows, "categories": ids[:2]}
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):
        judge = COCOeval(dataset(truth), dataset(found), "bbox")
        judge.params.iouThrs, judge.params.areaRng = np.array([iou]), [[0, 1e9]]
        judge.evaluate()
    tally, outcomes = np.zeros((len(truth), 2)), []
    for cell in filter(None, judge.evalImgs):
        counted, judged = cell["gtIgnore"] == 0, ~cell["dtIgnore"][0].astype(bool)
        tally[cell["image_id"]] += (cell["gtMatches"][0][counted] > 0).sum(), counted.sum()
        outcomes += np.c_[cell["dtScores"], cell["dtMatches"][0] > 0][judged].tolist()
    return tally[tally[:, 1] > 0], torch.tensor(outcomes)


@pytest.mark.parametrize("iou", [0.3, 0.5, 0.75])
def test_the_metrics_match_as_pycocotools_does(iou):
    found, truth = crowded_scenes(400)
    tally, outcomes = coco_outcomes(found, truth, iou)
    metrics = MetricCollection([DetectionRecall(iou), DetectionCalibrationError(10, iou=iou)])
    for start in range(0, 400, 77):
        metrics.update(found[start : start + 77], truth[start : start + 77])
    ece = cp.metrics.expected_calibration_error(outcomes[:, 0], outcomes[:, 1], 10).item()
    expected = {"DetectionRecall": np.mean(np.divide(*tally.T)), "DetectionCalibrationError": ece}
    assert {k: float(v) for k, v in metrics.compute().items()} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("alpha", [0.1, 0.3])
def test_the_threshold_is_the_highest_that_the_bound_allows(alpha):
    scores = SCORES[:300]
    n = sum(len(own) > 0 for own in scores)
    rule = cp.DetectionControl(alpha, box_alpha=0.2).fit(FOUND[:300], TRUTH[:300])
    above = torch.cat(scores)[torch.cat(scores) > rule.threshold].min()
    totals = [missed_shares(s, scores).sum() + 1 for s in (rule.threshold.float(), above)]
    assert totals[0] <= alpha * (n + 1) + 1e-9 < totals[1]
    other = cp.DetectionControl(0.2).fit(FOUND[:300], TRUTH[:300])
    pairs = zip(FOUND[:50], rule(FOUND[:50]), other(FOUND[:50], alpha=alpha), strict=True)
    for given, kept, at_alpha in pairs:
        chosen = given["scores"] >= rule.threshold
        torch.testing.assert_close({k: v[chosen] for k, v in given.items()}, at_alpha)
        assert kept.keys() - at_alpha.keys() == {"outer_boxes"}
    with pytest.raises(ValueError, match="fit another rule"):
        rule(FOUND[:1], alpha=0.5)


def draws_of_images(n, repeats):
    """Drawn with replacement, so that all the images together give the true rates."""
    return torch.randint(3000, (repeats, n), generator=seeded(2)).tolist()


def risk_curve(scores):
    """The true risk at any threshold."""
    values = torch.cat(scores)
    weights = torch.cat([torch.full_like(own, 1 / max(1, len(own))) for own in scores])
    return lambda threshold: float(weights[values < threshold].sum() / weights.sum())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:With all its detections kept")
def test_the_missed_share_is_alpha_on_average_and_with_delta_seldom_above():
    risk, risks, cautious = risk_curve(SCORES), [], []
    for places in draws_of_images(60, 300):
        data = some(FOUND, places), some(TRUTH, places)
        risks.append(risk(cp.DetectionControl(0.2).fit(*data).threshold))
        cautious.append(risk(cp.DetectionControl(0.2, delta=0.2).fit(*data).threshold))
    assert_mean_between(risks, 0.2 - 2 / 55, 0.2)
    assert sum(value > 0.2 for value in cautious) <= stats.binom(300, 0.2).isf(1e-4)
    assert np.mean(cautious) > 0.05


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:With all its detections kept")
def test_each_class_has_its_guarantee():
    by_label = [[s[t["labels"] == k] for s, t in zip(SCORES, TRUTH, strict=True)] for k in range(3)]
    curves, rule, risks = (
        list(map(risk_curve, by_label)),
        cp.DetectionControl(0.2, by_class=True),
        [],
    )
    for places in draws_of_images(80, 150):
        thresholds = rule.fit(some(FOUND, places), some(TRUTH, places)).threshold
        risks.append([curve(own) for curve, own in zip(curves, thresholds, strict=True)])
    for own in zip(*risks, strict=True):
        assert_mean_between(own, 0.2 - 2 / 55, 0.2)
    assert curves[2](cp.DetectionControl(0.2).fit(FOUND, TRUTH).threshold) > 0.25


@pytest.mark.slow
@pytest.mark.parametrize(("sharp_when_sure", "by_class"), [(True, False), (False, True)])
def test_outer_boxes_hold_their_share_of_the_found_objects(sharp_when_sure, by_class):
    found, truth = scenes(3000, 3, sharp_when_sure=sharp_when_sure)
    rows = []  # for each object that some detection finds
    for image, (d, t) in enumerate(zip(found, truth, strict=True)):
        places = finders(d, t)
        box, true, own = d["boxes"][places[places >= 0]], t["boxes"][places >= 0], places >= 0
        beyond = torch.cat([box[:, :2] - true[:, :2], true[:, 2:] - box[:, 2:]], dim=1)
        needed = (beyond / (box[:, 2:] - box[:, :2]).repeat(1, 2)).amax(dim=1)
        columns = torch.full_like(needed, image), t["labels"][own], d["scores"][places[own]], needed
        rows.append(torch.stack(columns))
    image, label, score, needed = torch.cat(rows, dim=1)

    rule, shares = cp.DetectionControl(0.4, box_alpha=0.1, by_class=by_class), []
    for places in draws_of_images(150, 100):
        rule.fit(some(found, places), some(truth, places))
        kept = score >= rule.threshold.expand(3)[label.long()]
        counts = image[kept].long().bincount()
        outside = image[kept].long().bincount((needed[kept] > rule.margin).double())
        shares.append(float((outside / counts)[counts > 0].mean()))
    assert_mean_between(shares, 0.07, 0.1)
    (last,) = rule([d := one([[10, 20, 30, 60]], [0], scores=[1.0])])
    gain = float(rule.margin) * torch.tensor([-20.0, -40, 20, 40])
    torch.testing.assert_close(last["outer_boxes"], d["boxes"] + gain, rtol=0, atol=1e-3)


def test_a_recall_out_of_reach_is_an_error_and_one_barely_reached_a_warning():
    found, truth = scenes(400, 4, never=0.3)
    reachable = 1 - float(missed_shares(0, object_scores(found, truth)).mean())
    rule = cp.DetectionControl(0.5).fit(found, truth)
    for attempt in (
        lambda: cp.DetectionControl(0.1).fit(found, truth),
        lambda: rule(found, alpha=0.1),
    ):
        with pytest.raises(ValueError, match=rf"reaches {reachable:.3f}.*own score threshold"):
            attempt()
    with pytest.raises(ValueError, match=r"for class 0.*for class 2"):
        cp.DetectionControl(0.1, by_class=True).fit(found, truth)
    with pytest.warns(cp.CalibrationWarning, match="within sampling error"):
        assert 0 < cp.DetectionControl(1.005 - reachable).fit(found, truth).threshold < 0.1
    scaled = [{**t, "boxes": t["boxes"] / 640} for t in truth]
    with pytest.raises(ValueError, match=r"reaches 0\.000.*units"):
        rule.fit(found, scaled)
    with pytest.raises(ValueError, match="0 calibration images have an object"):
        rule.fit(found[:20], [one([], [])] * 20)
    assert 0.1 < rule.threshold < 1  # a failed fit leaves the earlier one


def test_a_rare_or_unseen_class_keeps_all_its_detections():
    rare = one([[0, 0, 9, 9]], [5])
    found, truth = FOUND[:300] + [{**rare, "scores": [0.9]}] * 3, TRUTH[:300] + [rare] * 3
    with pytest.warns(cp.CalibrationWarning, match=r"class 5 is in 3.*keep all"):
        rule = cp.DetectionControl(0.2, by_class=True).fit(found, truth)
    assert rule.threshold[3:].tolist() == [0, 0, 0]
    (kept,) = rule([one([[0, 0, 9, 9]] * 4, [0, 4, 5, 77], scores=[1e-4] * 4)])
    assert kept["labels"].tolist() == [4, 5, 77]


def test_a_class_above_the_target_that_delta_cannot_certify_keeps_all_its_detections():
    truth = [one([[0, 0, 9, 9]], [0])] * 60
    found = [{**truth[0], "scores": [0.9]}] * 56 + [one([], [], scores=[])] * 4
    with pytest.warns(cp.CalibrationWarning, match=r"class 0 is in 60.*keep all"):
        assert cp.DetectionControl(0.1, by_class=True, delta=0.1).fit(found, truth).threshold == 0


def test_a_target_of_only_an_image_id_has_no_objects_and_the_images_entries_stay():
    found, rule = FOUND[:80], cp.DetectionControl(0.2)
    expected = rule.fit(found, [one([], [])] * 9 + TRUTH[9:80]).threshold
    truth = [{"image_id": 1}] * 9 + TRUTH[9:80]
    assert rule.fit(found, truth).threshold == expected
    wrapped = cp.ConformalModel(
        torch.nn.Identity(), rule, output_fn=lambda _, images: [found[int(i)] for i in images]
    )
    images = torch.arange(80.0).reshape(80, 1, 1, 1).unbind()
    wrapped.fit([(images[k : k + 8], tuple(truth[k : k + 8])) for k in range(0, 80, 8)])
    assert rule.threshold == expected
    with pytest.raises(TypeError, match="got the keys"):
        rule.fit(found, [{"image_id": 1, "bbox": [[0, 0, 9, 9]]}] * 80)
    given = one([[0, 0, 9, 9]] * 2, [0, 1], scores=[0.0, 1.0], orig_size=torch.tensor([48, 64]))
    assert rule([given])[0]["orig_size"].tolist() == [48, 64]


def test_usual_forms_give_the_same_and_keep_their_other_entries():
    rule = cp.DetectionControl(0.2).fit(FOUND[:80], TRUTH[:80])
    boxed = {"format": "XYXY", "canvas_size": (800, 800)}
    for form in (
        lambda image: {key: value.numpy() for key, value in image.items()},
        lambda image: {key: value.tolist() for key, value in image.items()},
        lambda image: image | {"boxes": tv_tensors.BoundingBoxes(image["boxes"], **boxed)},
    ):
        found, truth = tuple(map(form, FOUND[:80])), tuple(map(form, TRUTH[:80]))
        assert cp.DetectionControl(0.2).fit(found, truth).threshold == rule.threshold
        assert DetectionRecall()(rule(found), truth) == DetectionRecall()(rule(FOUND[:80]), truth)
    masks = torch.rand(2, 1, 5, 5)
    given = one([[0, 0, 9, 9]] * 2, [0, 1], scores=[0.0, 1.0], masks=masks, names=["a", "b"], id=7)
    (kept, empty) = rule([given, one([], [], scores=[])])
    assert (kept["names"], kept["id"], empty["boxes"].shape) == (["b"], 7, (0, 4))
    assert torch.equal(kept["masks"], masks[1:])
    assert rule([]) == []


def converted(images, layout):
    return [image | {"boxes": box_convert(image["boxes"], "xyxy", layout)} for image in images]


@pytest.mark.parametrize(
    ("found", "truth", "message"),
    [
        (FOUND[:40], converted(TRUTH[:40], "xywh"), "box_convert"),
        (converted(FOUND[:40], "cxcywh"), TRUTH[:40], "box_convert"),
        (FOUND[:40], TRUTH[:39], "40 images and targets for 39"),
        (TRUTH[:40], TRUTH[:40], "scores"),
        (FOUND[0], TRUTH[:3], "in place of the list"),
        (FOUND[:1], [{"boxes": [], "class_labels": []}], "batch_fn"),
        ([d | {"scores": d["scores"].logit()} for d in FOUND[:40]], TRUTH[:40], "sigmoid"),
        ([d | {"scores": d["scores"] * math.nan} for d in FOUND[:40]], TRUTH[:40], "NaN"),
        ([one([[0, 0, 1, 1]], [1, 2], scores=[1])], TRUTH[:1], "1 boxes but 2 labels"),
        (FOUND[:300], [*TRUTH[:299], one([[0, 0, 1, 1]], [-1])], "whole number.*sample 299"),
        (
            FOUND[:1],
            [
                {
                    "boxes": tv_tensors.BoundingBoxes(
                        [0, 0, 5, 5], format="XYWH", canvas_size=(9, 9)
                    ),
                    "labels": [1],
                }
            ],
            "XYWH",
        ),
    ],
)
def test_bad_input_is_refused(found, truth, message):
    with pytest.raises((ValueError, TypeError), match=message):
        cp.DetectionControl(0.3).fit(found, truth)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [cp.PlattScaling, cp.TemperatureScaling, cp.IsotonicCalibration])
def test_probs_are_the_chance_of_being_right(kind):
    found, truth = [], []
    for scores in torch.rand(2000, 6, generator=seeded(5)):
        boxes = 20 * torch.arange(6.0)[:, None] + torch.tensor([0, 0, 9, 9])
        right = torch.rand(6) < (scores.logit() / 2).sigmoid()
        found.append({"boxes": boxes, "labels": torch.ones(6).long(), "scores": scores})
        truth.append({"boxes": boxes[right], "labels": torch.ones(6).long()[right]})
    samples = numbered_images(truth)
    wrapped = cp.ConformalModel(Replay(found), cp.DetectionControl(0.1), calibrator=kind())
    kept = wrapped.fit(batches(samples[:1000], 50))([image for image, _ in samples[1000:]])
    scores, probs = (torch.cat([image[key] for image in kept]) for key in ("scores", "probs"))
    assert (probs - (scores.logit() / 2).sigmoid()).abs().mean() < 0.04
    plain = [{key: image[key] for key in found[0]} for image in kept]
    expected = {
        "recall": DetectionRecall()(kept, truth[1000:]),
        "ece": DetectionCalibrationError()(kept, truth[1000:]),
        "ece_uncalibrated": DetectionCalibrationError()(plain, truth[1000:]),
        "detections": len(scores) / 1000,
    }
    logged = wrapped.evaluate(batches(samples[1000:], 50))
    for key, value in expected.items():
        assert logged[key] == pytest.approx(float(value), rel=1e-4)
    assert logged["ece"] < logged["ece_uncalibrated"]
    assert logged["worst_class_recall"] == pytest.approx(logged["recall"])


@pytest.mark.parametrize(
    "form",
    [
        lambda images, targets: (images, targets),
        lambda images, targets: [list(images), list(targets), torch.arange(len(images))],
        lambda images, targets: {"images": images, "targets": targets},
        lambda images, targets: (torch.stack([image[:, :4] for image in images]), targets),
    ],
)
@pytest.mark.parametrize("size", [1, 2, 7])
def test_a_wrapper_takes_the_usual_batches(form, size):
    loader = [form(*batch) for batch in batches(numbered_images(TRUTH[:60]), size)]
    wrapped = cp.ConformalModel(Replay(FOUND), cp.DetectionControl(0.2, box_alpha=0.2)).fit(loader)
    alone = cp.DetectionControl(0.2, box_alpha=0.2).fit(FOUND[:60], TRUTH[:60])
    torch.testing.assert_close(wrapped.postprocess(FOUND[60:70]), alone(FOUND[60:70]))


def test_a_wrapper_is_saved_checked_and_not_exported(tmp_path):
    model, samples = tiny_fcos(), squares(80, 0)
    images, rule = (
        [image for image, _ in samples[:3]],
        cp.DetectionControl(0.5, iou=0.3, box_alpha=0.3),
    )
    wrapped = cp.ConformalModel(model, rule, calibrator=cp.PlattScaling()).fit(batches(samples))
    assert model.training
    wrapped.save_calibration(tmp_path)
    for other in (
        cp.ConformalModel.load_calibration(tmp_path, copy.deepcopy(model)),
        pickle.loads(pickle.dumps(wrapped)),
        wrapped.convert(copy.deepcopy, images),
    ):
        torch.testing.assert_close(other(images), wrapped(images))
    assert list(wrapped(images)[0]) == ["boxes", "scores", "labels", "probs", "outer_boxes"]
    with pytest.raises(TypeError, match="cannot be exported"):
        wrapped.to_onnx(tmp_path / "m.onnx", images)
    for option in ({"drift": cp.DriftMonitor()}, {"class_axis": -1}, {"from_logits": False}):
        with pytest.raises(ValueError, match="does not go with"):
            cp.ConformalModel(model, cp.DetectionControl(), **option)


def test_detr_works_through_its_own_post_processing():
    import transformers

    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    both = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()}
    own_backbone = {"backbone": None, "use_timm_backbone": False, "use_pretrained_backbone": False}
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=8, num_queries=5, **own_backbone, **both
    )
    model, processor = (
        transformers.DetrForObjectDetection(config),
        transformers.DetrImageProcessor(),
    )

    def output_fn(model, pixel_values):
        sizes = [pixel_values.shape[2:]] * len(pixel_values)
        return processor.post_process_object_detection(model(pixel_values), 0.0, sizes)

    images = torch.randn(40, 3, 16, 16)
    with torch.no_grad():
        truth = [
            {k: d[k][:1] for k in ("boxes", "labels")} for d in output_fn(model.eval(), images)
        ]
    wrapped = cp.ConformalModel(model, cp.DetectionControl(0.2), output_fn=output_fn)
    wrapped.fit([{"pixel_values": images, "labels": truth}])
    assert DetectionRecall()(wrapped(images), truth) >= 0.8


@pytest.mark.parametrize("padded_by", ["the processor", "a collator"])
def test_the_manuals_detr_recipe_gives_the_annotations_own_boxes(padded_by):
    import transformers

    manual = (ROOT / "docs" / "detection.md").read_text(encoding="utf-8")
    (code,) = [part.split("```")[0] for part in manual.split("```python") if "def batch_fn" in part]
    exec(code, recipe := {"torch": torch})
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 40, "longest_edge": 100})
    images = [np.zeros((*size, 3), np.uint8) for size in ((320, 160), (160, 400))]
    one = {"bbox": [30, 50, 56, 70], "category_id": 1, "area": 1.0, "iscrowd": 0}
    annotations = [{"image_id": k, "annotations": [one]} for k in range(2)]
    batch = processor(images, annotations=annotations, return_tensors="pt")
    if padded_by == "a collator":  # it pads the images, and leaves each one's labels alone
        batch["labels"] = [
            processor([image], annotations=[own], return_tensors="pt")["labels"][0]
            for image, own in zip(images, annotations, strict=True)
        ]
    (_, _, sizes), targets = recipe["batch_fn"](batch)
    assert sizes.tolist() == [[320, 160], [160, 400]]
    for target in targets:
        assert target["boxes"][0].tolist() == pytest.approx([30, 50, 86, 120], abs=0.01)


@pytest.mark.filterwarnings("ignore:With all its detections kept")
def test_the_callback_with_an_unchanged_detector(tmp_path):
    held_out, test, rule = batches(squares(80, 1)), squares(21, 2), {"iou": 0.3, "box_alpha": 0.3}
    callback = cp.callbacks.ConformalCallback(
        cp.DetectionControl(0.5, **rule),
        calibrator=cp.PlattScaling(),
        dataloader=held_out,
        class_names=["nothing", "$square"],
        log_validation=True,
    )
    options = {"logger": CSVLogger(tmp_path), "enable_checkpointing": True, "max_epochs": 1}
    model, trainer = Detector(), quiet_trainer(callback, **options)
    trainer.fit(model, batches(squares(16, 0)), batches(test, 2))
    (logged,) = trainer.test(model, batches(test, 2), verbose=False)
    images, truth = map(list, zip(*test, strict=True))
    served = cp.ConformalModel.from_checkpoint(
        trainer.checkpoint_callback.best_model_path, tiny_fcos()
    )
    kept = served(images)
    assert logged["conformal/recall"] == pytest.approx(
        float(DetectionRecall(0.3)(kept, truth)), abs=0.06
    )
    assert {f"conformal/{key}" for key in served.evaluate(batches(test))} < logged.keys()
    assert {path.name for path in tmp_path.rglob("*.png")} == {
        "conformal_detections.png",
        "conformal_reliability.png",
    }
    for loader in (batches(test, 2), [images[:2]], [(images[:2],)]):
        torch.testing.assert_close(trainer.predict(model, iter(loader))[0], served(images[:2]))


def test_training_images_among_the_calibration_images_are_refused():
    samples = squares(64, 0)
    callback = cp.callbacks.ConformalCallback(
        cp.DetectionControl(), dataloader=batches(samples[:48])
    )
    with pytest.raises(ValueError, match="also training samples"):
        quiet_trainer(callback).fit(Detector(), batches(copy.deepcopy(samples), shuffle=True))


def test_the_picture_shows_each_kind_of_box():
    truth = [one([[0, 0, 9, 9], [20, 20, 29, 29]], [0, 1])]
    found = [one([[0, 0, 9, 8], [30, 0, 39, 9]], [0, 0], scores=[0.9, 0.7])]
    found[0]["outer_boxes"] = found[0]["boxes"] + torch.tensor([-1, -1, 1, 1])
    ax = cp.plots.plot_detections([torch.rand(3, 40, 50)], found, truth, class_names=["$a", "b"])
    (cell,) = ax.child_axes
    corners = [tuple(patch.get_xy()) for patch in cell.patches]
    assert corners == [(0, 0), (30, 0), (20, 20), (-1, -1), (29, -1)]
    assert [text.get_text() for text in cell.texts] == ["$a: 0.90", "$a: 0.70"]
    assert [text.get_text() for text in ax.get_legend().get_texts()][2] == "missed object"
    ax.figure.canvas.draw()
