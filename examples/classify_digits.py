"""Train a small Hierarchical Transformer and its two baselines on scikit-learn's handwritten digits.

The 1,797 images are the test part of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, UCI
Machine Learning Repository), enlarged from 8 px to 32. Needs: pip install ".[examples]"
"""

import argparse
from typing import Any

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

from chvit.models.hierarchical import ConvClassifier, HierarchicalTransformer, HybridViT

BATCH = 32


def digits() -> list[Tensor]:
    """Training images, test images, training labels, test labels."""
    data = load_digits()
    images = F.interpolate(torch.from_numpy(data.images).float()[:, None] / 8 - 1, size=32, mode="bilinear")
    train, test = train_test_split(range(len(images)), test_size=0.25, random_state=0, stratify=data.target)
    labels = torch.from_numpy(data.target)
    return [images[train], images[test], labels[train], labels[test]]


def fit(model: nn.Module, images: Tensor, labels: Tensor, steps: int, seed: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps)
    draws = torch.Generator().manual_seed(seed)  # Every model sees the same batches.
    for _ in range(steps):
        batch = torch.randperm(len(images), generator=draws)[:BATCH]
        optimizer.zero_grad()
        F.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--steps", type=int, default=120)
    options.add_argument("--scales", type=int, default=3, choices=[2, 3, 4])
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = options.parse_args()
    train_images, test_images, train_labels, test_labels = (x.to(args.device) for x in digits())

    # A narrow ResNet-18 and 2 x 2 patches, so that a CPU is enough.
    cnn: dict[str, Any] = {"num_classes": 10, "in_chans": 1, "img_size": 32, "zoom": 2}
    cnn["backbone_options"] = {"channels": [16, 32, 64, 64]}
    attention: dict[str, Any] = {"embed_dim": 64, "depth": 2, "num_heads": 2}
    builders = {
        "ResNet alone": lambda: ConvClassifier(**cnn),
        "hybrid ViT": lambda: HybridViT(**cnn, **attention),
        "Hierarchical Transformer": lambda: HierarchicalTransformer(**cnn, **attention, scales=args.scales),
    }
    print(f"{len(train_images)} training and {len(test_images)} test images")
    for name, build in builders.items():
        torch.manual_seed(args.seed)
        model = build().to(args.device)
        fit(model, train_images, train_labels, args.steps, args.seed)
        with torch.no_grad():
            predicted = torch.cat([model.eval()(batch).argmax(1) for batch in test_images.split(BATCH)])
        parameters = sum(p.numel() for p in model.parameters())
        print(f"{name:26} {parameters:9,} parameters   accuracy {(predicted == test_labels).float().mean():.3f}")


if __name__ == "__main__":
    main()
