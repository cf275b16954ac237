"""Train a small Hierarchical U-Net and a plain U-Net to find the stained glands in a section of colon.

The image is scikit-image's `immunohistochemistry`, from the Center for Microscopy and Molecular Imaging. It has no
mask, so this one is model-labelled: the brown DAB stain is unmixed, smoothed and thresholded. The scores therefore say
how well a network learns that rule. The right quarter of the image is held out. Needs: pip install ".[examples]"
"""

import argparse
from pathlib import Path

import torch
from skimage import color, data, filters, io
from torch import Tensor, nn

from chvit.models.hierarchical import HierarchicalUNet, UNet
from chvit.segmentation import confusion_counts, dice, dice_ce_loss, iou

BATCH, CROP, TRAINING_COLUMNS = 8, 64, 384


def tissue() -> tuple[Tensor, Tensor]:
    """The image [3, 512, 512], from -1 to 1, and its mask [512, 512]."""
    pixels = data.immunohistochemistry()
    stain = filters.gaussian(color.rgb2hed(pixels)[..., 2], sigma=4)
    mask = torch.from_numpy(stain > filters.threshold_otsu(stain)).long()
    return torch.from_numpy(pixels).permute(2, 0, 1) / 127.5 - 1, mask


def fit(model: nn.Module, image: Tensor, mask: Tensor, steps: int, seed: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    draws = torch.Generator().manual_seed(seed)  # Both models see the same crops.
    for _ in range(steps):
        tops, lefts = (torch.randint(side - CROP + 1, (BATCH,), generator=draws).tolist() for side in mask.shape)
        crops, masks = (
            torch.stack([x[..., top : top + CROP, left : left + CROP] for top, left in zip(tops, lefts, strict=True)])
            for x in (image, mask)
        )
        optimizer.zero_grad()
        dice_ce_loss(model(crops), masks).backward()
        optimizer.step()
        schedule.step()


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--steps", type=int, default=200)
    options.add_argument("--scales", type=int, default=4, choices=[2, 3, 4])
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options.add_argument("--picture", type=Path, help="write the held-out strip, its mask and both predictions here")
    args = options.parse_args()
    (train_image, test_image), (train_mask, test_mask) = (
        x.to(args.device).split(TRAINING_COLUMNS, -1) for x in tissue()
    )

    builders = {
        "U-Net": lambda: UNet(img_size=CROP, width=4),
        "Hierarchical U-Net": lambda: HierarchicalUNet(
            img_size=CROP, width=4, scales=args.scales, embed_dim=64, depth=2, num_heads=2
        ),
    }
    share = test_mask.float().mean()
    print(
        f"{share:.1%} of the held-out pixels are stained; calling all of them so has Dice {2 * share / (1 + share):.3f}"
    )
    masks = [test_mask]
    for name, build in builders.items():
        torch.manual_seed(args.seed)
        model = build().to(args.device)
        fit(model, train_image, train_mask, args.steps, args.seed)
        with torch.no_grad():
            logits = model.eval()(test_image[None])
        counts, parameters = confusion_counts(logits, test_mask[None]), sum(p.numel() for p in model.parameters())
        print(f"{name:20} {parameters:9,} parameters   Dice {dice(counts)[1]:.3f}   IoU {iou(counts)[1]:.3f}")
        masks.append(logits[0].argmax(0))
    if args.picture:
        panels = torch.cat([(test_image + 1) / 2, *(mask.expand(3, -1, -1) for mask in masks)], 2)
        args.picture.parent.mkdir(parents=True, exist_ok=True)
        io.imsave(args.picture, (255 * panels).byte().permute(1, 2, 0).cpu().numpy())


if __name__ == "__main__":
    main()
