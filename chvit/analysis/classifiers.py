"""The two classifiers that score frozen features: a linear one, and nearest neighbours."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from chvit.analysis.config import ProbeConfig
from chvit.runs.schedules import cosine

_MOMENTUM = 0.9
_VOTE_TEMPERATURE = 0.07
_QUERIES, _KEYS = 1024, 65536  # similarities are computed in tiles of this size


def fit_linear(
    features: Tensor,
    labels: Tensor,
    classes: int,
    config: ProbeConfig,
    device: torch.device,
    on_epoch: Callable[[dict[str, float], Tensor, Tensor], None],
) -> tuple[Tensor, Tensor]:
    """SGD on a cosine. Returns the weight [K, F] and the bias [K] for the features [N, F] as they are.

    The features stay on the host. `on_epoch` gets each epoch's metrics, and the weight and the bias so far.
    """
    mean, std = features.new_zeros(features.shape[1]), features.new_ones(features.shape[1])
    if config.standardize:
        std, mean = torch.std_mean(features, 0, correction=0)
        std = std.masked_fill(std <= 1e-6 * mean.abs().clamp(min=1), 1)  # a constant feature holds only rounding
    mean, std = mean.to(device), std.to(device)
    weight = torch.zeros(classes, features.shape[1], device=device, requires_grad=True)
    bias = torch.zeros(classes, device=device, requires_grad=True)
    optimizer = torch.optim.SGD([weight, bias], config.lr, momentum=_MOMENTUM)
    generator, step = torch.Generator().manual_seed(config.seed), 0
    batch_size = config.probe_batch_size or len(labels)

    def folded() -> tuple[Tensor, Tensor]:
        scaled = weight.detach() / std
        return scaled.cpu(), (bias.detach() - scaled @ mean).cpu()

    for epoch in range(config.epochs):
        optimizer.param_groups[0]["lr"] = rate = cosine(config.lr, 0.0, epoch / config.epochs)
        sums = torch.zeros(2, device=device)
        for rows in torch.randperm(len(labels), generator=generator).split(batch_size):
            truth = labels[rows].to(device)
            with torch.enable_grad():
                logits = F.linear((features[rows].to(device) - mean) / std, weight, bias)
                loss = F.cross_entropy(logits, truth, reduction="sum")
                optimizer.zero_grad()
                (loss / batch_size).backward()  # a short last batch takes a short step
            optimizer.step()
            sums += torch.stack([loss.detach(), (logits.argmax(1) == truth).sum()])
            step += 1
        mean_loss, accuracy = (sums / len(labels)).tolist()
        row = {"epoch": epoch + 1, "step": step, "lr": rate, "train_loss": mean_loss, "train_accuracy": accuracy}
        on_epoch(row, *folded())
    return folded()


def nearest_neighbours(
    known: Tensor, labels: Tensor, queries: Tensor, classes: int, k: int, device: torch.device
) -> Tensor:
    """The class of each of `queries` [Q, D]: the `k` most similar of `known` [N, D] vote with exp(cosine / 0.07)."""
    keys, predicted = [F.normalize(part.to(device), dim=1) for part in known.split(_KEYS)], []
    for part in queries.split(_QUERIES):
        unit = F.normalize(part.to(device), dim=1)
        tops = [(unit @ tile.T).topk(min(k, len(tile))) for tile in keys]
        cosines, best = torch.cat([top.values for top in tops], 1).topk(min(k, len(known)))
        rows = torch.cat([top.indices + i * _KEYS for i, top in enumerate(tops)], 1).gather(1, best).cpu()
        weights = (cosines / _VOTE_TEMPERATURE).exp().cpu()
        predicted.append(weights.new_zeros(len(part), classes).scatter_add_(1, labels[rows], weights).argmax(1))
    return torch.cat(predicted)
