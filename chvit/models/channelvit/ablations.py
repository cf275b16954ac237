"""ChannelViT with one of its ideas taken away: the tied filter, the embedding per channel, or HCS."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from chvit.errors import InputError
from chvit.models.channelvit.model import ChannelVisionTransformer
from chvit.models.channelvit.patch_embed import PatchEmbedPerChannel
from chvit.models.layers.dense import check_input_drop, drop_channels
from chvit_kernels.patch_embed import reference
from chvit_kernels.patch_embed.layout import SEQUENCE, Planes

Model = TypeVar("Model", bound=nn.Module)

KEYWORDS = frozenset({"untied", "mean_embedding", "input_drop"})


class AblatedPatchEmbed(PatchEmbedPerChannel):
    """With `untied`, `proj.weight` is [D, C, 1, P, P]. Loading a tied filter gives each channel a copy of it."""

    def __init__(self, tied: PatchEmbedPerChannel, untied: bool, mean_embedding: bool) -> None:
        (channels, width), size = tied.embeddings().shape, tied.patch_size
        super().__init__(tied.img_size, size, channels, width, tied.layout, *tied.statistics or ())
        self.untied, self.mean_embedding = untied, mean_embedding
        if untied:  # Each filter is drawn as the tied one is.
            self.proj.weight = nn.Parameter(torch.empty(width, channels, 1, size, size).uniform_(-1 / size, 1 / size))
            self.proj.in_channels = channels

    def embeddings(self) -> Tensor:
        table = super().embeddings()
        return table.mean(0).repeat(len(table), 1) if self.mean_embedding else table

    def forward(self, images: Tensor, planes: Planes, positions: Tensor, cls_token: Tensor) -> Tensor:
        if not self.untied:
            return super().forward(images, planes, positions, cls_token)
        filters, count = self.proj.weight[:, :, 0], len(planes.starts) - 1
        assert self.proj.bias is not None
        tables = positions[None] if positions.dim() == 2 else positions
        given = reference.Inputs(
            images, filters[:, 0], self.proj.bias, self.embeddings(), tables, cls_token, planes.table,
            *self.normalisation(images), count,
        )  # fmt: skip
        at = reference.entries(given)
        patches = reference.patches_of(given, at)
        # Sorted by channel, the planes need one product each with a filter. A row of padding adds zeros to its slot.
        slots = at.channel * count + planes.table[:, SEQUENCE]
        by_channel = patches.new_zeros(filters.shape[1] * count, *patches.shape[1:]).index_add(0, slots, patches)
        by_channel = by_channel.unflatten(0, (filters.shape[1], count)).flatten(1, 2)
        projected = (by_channel @ filters.flatten(2).permute(1, 2, 0)).unflatten(1, (count, patches.shape[1]))
        return reference.pack(given, at, projected.flatten(0, 1).index_select(0, slots))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        weight = state_dict.get(key := prefix + "proj.weight")
        if self.untied and weight is not None and weight.dim() == 5 and weight.shape[1] == 1:
            state_dict[key] = weight.repeat(1, self.proj.in_channels, 1, 1, 1)
        super()._load_from_state_dict(state_dict, prefix, *rest)


class AblatedChannelViT(ChannelVisionTransformer):
    """`untied` gives each channel its own patch filter; `mean_embedding` gives all channels the mean of their
    embeddings; `input_drop` drops each channel of each image with that probability, in training."""

    patch_embed: AblatedPatchEmbed

    def __init__(
        self, *sizes: Any, untied: bool = False, mean_embedding: bool = False, input_drop: float = 0.0, **keywords: Any
    ) -> None:
        super().__init__(*sizes, **keywords)
        self.input_drop = check_input_drop(input_drop)
        self.patch_embed = AblatedPatchEmbed(self.patch_embed, untied, mean_embedding)

    @property
    def config(self) -> dict[str, Any]:  # type: ignore[override]
        embed = self.patch_embed
        ablations = {"untied": embed.untied, "mean_embedding": embed.mean_embedding, "input_drop": self.input_drop}
        return super().config | ablations

    def _sample(self, *args: Any, **keywords: Any) -> Tensor:
        keep = super()._sample(*args, **keywords)
        return drop_channels(keep, self.input_drop) if self.training and self.input_drop else keep


def class_for(kind: Any, keywords: dict[str, Any]) -> Any:
    """`kind`, or the subclass of ChannelViT that takes these keywords."""
    return AblatedChannelViT if kind is ChannelVisionTransformer and KEYWORDS & keywords.keys() else kind


def with_mean_embedding(model: Model) -> Model:
    """A copy of a trained ChannelViT, or of a run's model, in which every channel has the mean of the embeddings."""
    model = copy.deepcopy(model)
    embeds = [module for module in model.modules() if isinstance(module, PatchEmbedPerChannel)]
    if not embeds:
        raise InputError(f"this {type(model).__name__} has no channel embeddings; it needs to be a ChannelViT")
    with torch.no_grad():
        for embed in embeds:
            embed.embeddings().copy_(embed.embeddings().mean(0))
    return model
