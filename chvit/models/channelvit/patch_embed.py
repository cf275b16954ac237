"""ChannelViT's patch embedding: one filter for all channels, and an embedding for each."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from chvit.errors import InputError
from chvit_kernels import patch_embed
from chvit_kernels.patch_embed.layout import Planes
from chvit_kernels.patch_embed.op import RAW_DTYPES

LAYOUTS = ("channelvit", "hcs")


class PatchEmbedPerChannel(nn.Module):
    """`layout` says how the state dict stores the channel embedding: as in the official `channelvit_*` models,
    [1, D, C, 1, 1], or as in the `hcs_channelvit_*` ones, an `nn.Embedding`. Either loads both."""

    channel_embed: Any

    def __init__(
        self,
        img_size: int,
        patch_size: int,
        in_chans: int,
        embed_dim: int,
        layout: str,
        pixel_mean: Sequence[float] | None = None,
        pixel_std: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        if layout not in LAYOUTS:
            raise InputError(f"layout is {layout!r}; it needs 'channelvit' or 'hcs'")
        self.img_size, self.patch_size, self.layout = img_size, patch_size, layout
        self.num_patches = (img_size // patch_size) ** 2 * in_chans
        self.proj = nn.Conv3d(1, embed_dim, (1, patch_size, patch_size), stride=(1, patch_size, patch_size))
        if layout == "hcs":
            self.channel_embed = nn.Embedding(in_chans, embed_dim)
        else:
            self.channel_embed = nn.Parameter(torch.empty(1, embed_dim, in_chans, 1, 1))
        nn.init.trunc_normal_(self.channel_embed.weight if layout == "hcs" else self.channel_embed, std=0.02)
        self.statistics = _statistics(pixel_mean, pixel_std, in_chans)
        # Kept as the bits of float32, which `model.half()` would round if they were stored as floats.
        bits = None if self.statistics is None else torch.tensor(self.statistics, dtype=torch.float32).view(torch.int32)
        self.register_buffer("statistics_bits", bits, persistent=False)

    def embeddings(self) -> Tensor:
        """The channel embeddings as [C, D], whatever the layout."""
        return self.channel_embed.weight if self.layout == "hcs" else self.channel_embed[0, :, :, 0, 0].T

    def normalisation(self, images: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The mean and std per channel id, if the model has them."""
        if isinstance(self.statistics_bits, Tensor):
            mean, std = self.statistics_bits.view(torch.float32)
            return mean, std
        if images.dtype in RAW_DTYPES:
            raise InputError(
                f"x is {images.dtype}; it needs normalised floating-point pixels, "
                "or a model built with pixel_mean and pixel_std"
            )
        return None, None

    def forward(self, images: Tensor, planes: Planes, positions: Tensor, cls_token: Tensor) -> Tensor:
        mean, std = self.normalisation(images)
        weight, bias = self.proj.weight[:, 0, 0], self.proj.bias
        assert bias is not None
        return patch_embed(images, planes, weight, bias, self.embeddings(), positions, cls_token, mean=mean, std=std)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        plain, nested = prefix + "channel_embed", prefix + "channel_embed.weight"
        if self.layout == "hcs" and plain in state_dict and nested not in state_dict:
            state_dict[nested] = state_dict.pop(plain)[0, :, :, 0, 0].T.contiguous()
        elif self.layout != "hcs" and nested in state_dict and plain not in state_dict:
            state_dict[plain] = state_dict.pop(nested).T.contiguous()[None, :, :, None, None]
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _statistics(mean: Sequence[float] | None, std: Sequence[float] | None, channels: int) -> list[list[float]] | None:
    if mean is None and std is None:
        return None
    values = []
    for name, given in ("pixel_mean", mean), ("pixel_std", std):
        row = None if given is None else torch.as_tensor(given, dtype=torch.float64, device="cpu")
        if (
            row is None
            or row.shape != (channels,)
            or not row.isfinite().all()
            or (name == "pixel_std" and row.min() <= 0)
        ):
            kind = "positive" if name == "pixel_std" else "finite"
            raise InputError(f"{name} is {given}; it needs {channels} {kind} numbers, one for each of in_chans")
        values.append(row.tolist())
    return values
