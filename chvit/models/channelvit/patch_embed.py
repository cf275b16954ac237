"""ChannelViT's patch embedding: one filter for all channels, and an embedding for each."""

from typing import Any

import torch
from torch import Tensor, nn

from chvit.errors import InputError
from chvit.models.layers.calls import ExtraTokens, Parser
from chvit.models.layers.fusing import is_plain
from chvit.models.layers.intake import Normaliser, Sampler, checked_statistics
from chvit.models.layers.plan import Plan, Planner
from chvit.models.parts import first_weight
from chvit.models.transformer import Settings
from chvit_kernels import patch_embed
from chvit_kernels.patch_embed.layout import Planes
from chvit_kernels.patch_embed.reference import as_patches, embed_with


class PatchEmbedPerChannel(Sampler, Normaliser):
    """`layout` says how the state dict stores the channel embedding: as in the official `channelvit_*` models,
    [1, D, C, 1, 1], or as in the `hcs_channelvit_*` ones, an `nn.Embedding`. Either loads both.

    With `untied`, each channel has a filter, and `proj.weight` is [D, C, 1, P, P]; a tied one loads as C copies.
    With `mean_embedding`, every channel gets the mean of the embeddings.
    """

    proj: Any
    channel_embed: Any

    def __init__(self, settings: Settings, layout: str | None, untied: bool, mean_embedding: bool) -> None:
        super().__init__()
        patch_size, in_chans, embed_dim = settings.patch_size, settings.in_chans, settings.embed_dim
        # Officially, only the class with the other layout has `enable_sample`.
        layout = layout or ("channelvit" if settings.enable_sample is None else "hcs")
        if layout not in ("channelvit", "hcs"):
            raise InputError(f"layout is {layout!r}; it needs 'channelvit' or 'hcs'")
        self.img_size, self.patch_size, self.layout, self.hcs = settings.img_size, patch_size, layout, settings.hcs
        self.untied, self.mean_embedding = untied, mean_embedding
        self.num_patches = (self.img_size // patch_size) ** 2 * in_chans
        window = (1, patch_size, patch_size)
        self.proj = nn.Conv3d(in_chans if untied else 1, embed_dim, window, stride=window)
        if untied:  # Each filter is drawn as the tied one is.
            for parameter in self.proj.parameters():
                nn.init.uniform_(parameter, -1 / patch_size, 1 / patch_size)
        if layout == "hcs":
            self.channel_embed = nn.Embedding(in_chans, embed_dim)
        else:
            self.channel_embed = nn.Parameter(torch.empty(1, embed_dim, in_chans, 1, 1))
        nn.init.trunc_normal_(self.channel_embed.weight if layout == "hcs" else self.channel_embed, std=0.02)
        self.statistics = checked_statistics(settings.pixel_mean, settings.pixel_std, in_chans)

    def embeddings(self) -> Tensor:
        """The channel embeddings as [C, D], whatever the layout."""
        if self.layout != "hcs":
            table = self.channel_embed.flatten(2).squeeze(0).T
        elif is_plain(self.channel_embed, nn.Embedding):
            table = self.channel_embed.weight
        else:
            weight = self.channel_embed.weight
            table = self.channel_embed(torch.arange(len(weight), device=weight.device))
        return table.mean(0).repeat(len(table), 1) if self.mean_embedding else table

    def forward(self, x: Tensor, extra_tokens: ExtraTokens = None, **packing: Any) -> Any:
        """`packed`, as the model calls it; or the official call, [B, m, H, W] -> [B, mN, D] with no positions.

        In the "hcs" layout the official call samples channels in training, and gives the tokens and m.
        """
        if packing:
            return self.packed(x, **packing)
        table = self.embeddings()
        # The result is dense, so one draw serves the whole batch.
        sampling = "batch" if self.sampling and self.layout == "hcs" else None
        ((_, selection),) = Parser(len(table), None, self.patch_size, table, sampling).parse(x, extra_tokens).parts
        plan = Planner(len(table), self.patch_size, x.device).plan(selection)
        patches = (x.shape[2] // self.patch_size) * (x.shape[3] // self.patch_size)
        nothing = table.new_zeros(patches, table.shape[1])
        rows = self.packed(x, plan, nothing, nothing[0])
        kept = len(plan.table) // len(x) if len(x) else x.shape[1]
        tokens = rows.unflatten(0, (len(x), 1 + kept * patches))[:, 1:]
        return (tokens, kept) if self.layout == "hcs" else tokens

    def packed(self, x: Tensor, plan: Plan, positions: Tensor, extras: Tensor) -> Tensor:
        """The packed tokens [T, D] of the planned planes. `extras` open each sequence."""
        mean, std = self.normalisation(x)
        window = 1, self.patch_size, self.patch_size
        if type(self.proj) is nn.Conv3d and (self.proj.stride, self.proj.padding) != (window, (0, 0, 0)):
            raise InputError(
                f"patch_embed.proj has the stride {self.proj.stride} and the padding {self.proj.padding}; patches need "
                f"to tile the image. Override prepare_tokens to embed them otherwise"
            )
        planes, rest = Planes(plan.table, plan.starts), (self.embeddings(), positions, extras)
        keywords: dict[str, Any] = {"mean": mean, "std": std, "patches": plan.chosen}
        if self.untied or not is_plain(self.proj, nn.Conv3d):
            return embed_with(self._project, x, planes, *rest, **keywords, patch_size=self.patch_size)
        return patch_embed(x, planes, self.proj.weight.flatten(0, 2), self.proj.bias, *rest, **keywords)

    def _project(self, pixels: Tensor, ids: Tensor) -> Tensor:
        """Planes [K, H, W] of the channels `ids` [K] -> [K, N, D], where no kernel can stand in for `proj`."""
        pixels = pixels.to(first_weight(self.proj).dtype)
        if not self.untied:
            return self.proj(pixels[:, None, None]).flatten(2).mT
        if type(self.proj) is not nn.Conv3d or self.proj.bias is None:
            raise InputError("an untied patch filter takes no adapter; train patch_embed.proj itself, or leave it out")
        patches = as_patches(pixels, self.patch_size)
        return patches @ self.proj.weight.flatten(2).permute(1, 2, 0).index_select(0, ids) + self.proj.bias

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        plain, nested = prefix + "channel_embed", prefix + "channel_embed.weight"
        if self.layout == "hcs" and plain in state_dict and nested not in state_dict:
            state_dict[nested] = state_dict.pop(plain)[0, :, :, 0, 0].T.contiguous()
        elif self.layout != "hcs" and nested in state_dict and plain not in state_dict:
            state_dict[plain] = state_dict.pop(nested).T.contiguous()[None, :, :, None, None]
        weight = state_dict.get(key := prefix + "proj.weight")
        if self.untied and weight is not None and weight.dim() == 5 and weight.shape[1] == 1:
            state_dict[key] = weight.repeat(1, self.proj.in_channels, 1, 1, 1)
        super()._load_from_state_dict(state_dict, prefix, *rest)
