import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score, jaccard_score

from chvit.segmentation import confusion_counts, dice, dice_ce_loss, iou


def test_scores_add_up_over_batches_to_scikit_learns():
    logits, target = torch.randn(6, 3, 8, 8), torch.randint(4, (6, 8, 8), dtype=torch.uint8)
    counts = sum(
        confusion_counts(*batch, ignore_index=3) for batch in zip(logits.split(4), target.split(4), strict=True)
    )
    truth, predicted = target[target != 3], logits.argmax(1)[target != 3]
    assert counts.sum(1).tolist() == truth.bincount().tolist()
    assert dice(counts).tolist() == pytest.approx(f1_score(truth, predicted, average=None))
    assert iou(counts).tolist() == pytest.approx(jaccard_score(truth, predicted, average=None))


def test_an_absent_class_has_no_score():
    counts = torch.tensor([[5, 0], [0, 0]])
    assert dice(counts).isnan().tolist() == iou(counts).isnan().tolist() == [False, True]


def test_both_terms_of_the_loss():
    logits, target = torch.randn(2, 3, 8, 8), torch.randint(3, (2, 8, 8))
    torch.testing.assert_close(dice_ce_loss(logits, target, dice_weight=0), F.cross_entropy(logits, target))
    undecided, one_of_four = torch.zeros(1, 2, 2, 2), torch.tensor([[[0, 0], [0, 1]]])
    soft_dice = ((2 * 1.5 + 1) / (2 + 3 + 1) + (2 * 0.5 + 1) / (2 + 1 + 1)) / 2
    assert dice_ce_loss(undecided, one_of_four, dice_weight=1).item() == pytest.approx(1 - soft_dice)
    assert dice_ce_loss(50.0 * F.one_hot(target).movedim(-1, 1), target) < 1e-6


def test_ignored_pixels_do_not_count():
    logits, target = torch.randn(2, 3, 8, 8, requires_grad=True), torch.randint(3, (2, 8, 8))
    target[1] = 255
    loss = dice_ce_loss(logits, target, ignore_index=255)
    torch.testing.assert_close(loss, dice_ce_loss(logits[:1], target[:1]))
    assert not torch.autograd.grad(loss, logits)[0][1].any()
    assert dice_ce_loss(logits[1:], target[1:], ignore_index=255) == 0


@pytest.mark.parametrize(
    ("classes", "target", "message"),
    [
        (2, torch.full((1, 4, 4), 255), "ignore_index=255"),
        (2, torch.zeros(1, 1, 4, 4, dtype=torch.int64), r"target \[B, H, W\]"),
        (2, torch.zeros(1, 4, 4), "integer class ids"),
        (1, torch.zeros(1, 4, 4, dtype=torch.int64), "num_classes=2"),
    ],
)
def test_bad_targets(classes, target, message):
    for function in dice_ce_loss, confusion_counts:
        with pytest.raises((TypeError, ValueError), match=message):
            function(torch.zeros(1, classes, 4, 4), target)
