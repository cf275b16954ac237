"""What a model has learnt of its channels, and what the data says of them."""

import torch
from torch import Tensor, nn

from chvit.analysis.maps import Target, backbone_of, class_count, class_ids, relevance
from chvit.errors import InputError
from chvit.models.layers import calls
from chvit.trained.model import Channels


def peak_sums(maps: Tensor, labels: Tensor, keep: Tensor, classes: int) -> Tensor:
    """float64 [2, K, m]: for each label and plane, the sum of the maps' maxima, and their count. Batches add up."""
    present = keep.double() if maps.shape[1] == keep.shape[1] else torch.ones(len(maps), 1, dtype=torch.float64)
    terms = torch.stack([maps.amax((2, 3)).cpu() * present, present])
    return terms.new_zeros(2, classes, maps.shape[1]).index_add_(1, labels, terms)


def relevance_by_label(
    model: nn.Module,
    x: Tensor,
    labels: Target,
    mask: Tensor | None = None,
    *,
    channels: Channels = None,
    plain_gradient: bool = False,
) -> Tensor:
    """[K, m]: the highest relevance in each channel for an image's own label, averaged over that label's images.

    NaN where no image of the label has the channel.
    """
    backbone_of(model)
    ids = class_ids(model, labels, len(x))
    maps = relevance(model, x, ids, mask, channels=channels, plain_gradient=plain_gradient)
    total, count = peak_sums(maps, ids, calls.available_planes(mask, *x.shape[:2]), class_count(model))
    return (total / count).float()


def pair_sums(x: Tensor, keep: Tensor) -> Tensor:
    """float64 [4, m, m]: the sums of 1, a, a^2 and ab over the images that have both planes. Batches add up."""
    sums = torch.zeros(4, x.shape[1], x.shape[1], dtype=torch.float64, device=x.device)
    for image, has in zip(x.detach(), keep.to(x.device), strict=True):
        a = image.flatten(1).double().masked_fill(~has[:, None], 0)
        both = (has[:, None] & has).double()
        sums += torch.stack([both * a.shape[1], both * a.sum(1, True), both * a.square().sum(1, True), a @ a.T])
    return sums.cpu()


def correlation_of(sums: Tensor) -> Tensor:
    mean, square, product = sums[1:] / sums[0]
    variance = square - mean**2
    std = variance.masked_fill(variance <= 1e-12 * square, torch.nan).sqrt()
    return ((product - mean * mean.T) / (std * std.T)).clamp(-1, 1).float()


def input_correlation(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """[m, m]: Pearson's correlation of the planes of `x` [B, m, H, W], over all pixels of the images that have both.

    NaN for a constant plane, and for two that never meet.
    """
    calls.check_images(x, 4, 1)
    return correlation_of(pair_sums(x, calls.available_planes(mask, *x.shape[:2])))


def embedding_correlation(model: nn.Module) -> Tensor:
    """[C, C]: Pearson's correlation of a ChannelViT's channel embeddings."""
    if backbone_of(model).reads != "tokens":
        raise InputError("a ViT has no channel embeddings; this needs a ChannelViT")
    embeddings = backbone_of(model).patch_embed.embeddings().detach().cpu().float()
    return embeddings.corrcoef().reshape(len(embeddings), len(embeddings))


def patch_filters(model: nn.Module) -> Tensor:
    """The filters of the patch embedding: [D, 1, P, P] where the channels share them, else [D, C, P, P]."""
    backbone = backbone_of(model)
    weight, patch = backbone.patch_embed.proj.weight.detach().cpu().float(), backbone.patch_embed.patch_size
    return weight.reshape(backbone.num_features, -1, patch, patch).clone()
