import pytest
import torch

from chvit_kernels import patch_embed, plan_planes

KEEP = torch.ones(2, 3, dtype=torch.bool)
GOOD = {
    "images": torch.randn(2, 3, 8, 8),
    "planes": plan_planes(KEEP),
    "weight": torch.randn(6, 4, 4),
    "bias": torch.randn(6),
    "channel_embed": torch.randn(3, 6),
    "pos_embed": torch.randn(4, 6),
    "cls_token": torch.randn(6),
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": torch.randn(3, 8, 8)}, r"images has shape \[3, 8, 8\]; it needs \[B, C, H, W\]"),
        ({"images": torch.zeros(2, 3, 8, 8, dtype=torch.int32)}, "images is torch.int32"),
        ({"images": torch.zeros(2, 3, 8, 8, dtype=torch.uint8)}, "needs both mean and std"),
        ({"mean": torch.zeros(3)}, "only one of mean and std"),
        ({"mean": torch.zeros(2), "std": torch.ones(2)}, r"mean has shape \[2\]; it needs \[3\]"),
        ({"images": torch.randn(2, 3, 3, 8)}, "images are 3 x 8; they need at least one patch of 4 x 4"),
        ({"images": torch.randn(2, 2, 8, 8)}, "planes has the plane 2; each image has only 0 to 1"),
        ({"images": torch.randn(1, 3, 8, 8)}, "planes has the image 1"),
        ({"images": torch.randn(2, 3, 8, 12)}, r"pos_embed has shape \[4, 6\]; it needs \[6, 6\]"),
        ({"channel_embed": torch.randn(2, 6)}, "planes has the channel id 2; channel_embed has only 0 to 1"),
        ({"weight": torch.randn(6, 16)}, r"it needs \[D, P, P\]"),
        ({"planes": KEEP}, "the result of plan_planes"),
        ({"bias": torch.randn(6, device="meta")}, "bias is on meta"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        patch_embed(**GOOD | change)


@pytest.mark.parametrize(
    ("keep", "channels", "message"),
    [
        (KEEP.int(), None, r"it needs bool \[B, C\]"),
        (torch.tensor([[True], [False]]), None, "image 1 keeps no channel"),
        (KEEP, [0, 1], r"it needs integers of shape \[2, 3\] or \[3\]"),
        (KEEP, [0, -1, 2], "the id -1"),
        (KEEP, [[0, 1, 2], [2, 1, 2]], "the id 2 twice for image 1"),
    ],
)
def test_bad_plans(keep, channels, message):
    with pytest.raises(ValueError, match=message):
        plan_planes(keep, channels)


def test_autocast_multiplies_in_half_and_keeps_the_stream_wide():
    with torch.autocast("cpu", torch.bfloat16):
        tokens = patch_embed(**GOOD)
    assert tokens.dtype == torch.float32
    assert torch.equal(tokens, patch_embed(**GOOD | {"weight": GOOD["weight"].bfloat16()}))
