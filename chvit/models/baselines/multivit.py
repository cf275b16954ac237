"""MultiViT: a single-channel ViT for each channel, and an MLP on their pooled features."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from chvit.errors import InputError
from chvit.models.baselines.vit import VisionTransformer
from chvit.models.layers.block import NormLayer
from chvit.models.layers.calls import Call, ExtraTokens, Images
from chvit.models.layers.intake import Placement
from chvit.models.transformer import Transformer
from chvit_kernels.runtime import to_device


class MultiViT(Transformer):
    """`pooling` is "mean" or "max", over the channels that an image keeps. Each ViT sees only the images that keep its
    channel."""

    reads = "branches"
    untraceable = "a MultiViT deals the images out to its ViTs on the host"

    def _build(self, norm_layer: NormLayer, enable_sample: bool | None, pooling: str = "mean") -> None:
        if pooling not in ("mean", "max"):
            raise InputError(f"pooling is {pooling!r}; it needs 'mean' or 'max'")
        self.pooling = pooling
        of_the_whole = [
            "in_chans",
            "num_classes",
            "hcs",
            "input_drop",
            "channel_names",
            "pixel_mean",
            "pixel_std",
            "pooling",
        ]
        sizes = {name: value for name, value in self._keywords.items() if name not in of_the_whole}
        vits = (VisionTransformer(**sizes, in_chans=1, norm_layer=norm_layer) for _ in range(self.in_chans))
        self.vits: Any = nn.ModuleList(vits)
        width, hidden = self.embed_dim, int(self.embed_dim * sizes["mlp_ratio"])
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))

    def _current(self) -> dict[str, Any]:
        return super()._current() | {"pooling": self.pooling}

    def drop_path_rates(self) -> list[float]:
        return [rate for vit in self.vits for rate in vit.drop_path_rates()]

    def lay_out(
        self, keep: Tensor, source: Tensor, side: int, capacity: int = 0, patches: Tensor | None = None
    ) -> Placement:
        self._refuse_patches(patches)
        return Placement(to_device(source, self.weight_device), keep)

    def arguments(self, planes: Tensor, layout: Placement) -> tuple[Tensor, dict[str, Any]]:
        return layout.gather(planes), {"mask": layout.keep}

    def forward(
        self,
        x: Images,
        extra_tokens: ExtraTokens = None,
        *,
        channels: Any = None,
        mask: Any = None,
        drop_path: Tensor | None = None,
    ) -> Tensor:
        """[B, D]. As officially, `head` is not applied. `drop_path` [B, C * 2 * depth] needs x as one batch."""
        call = self._parse(x, extra_tokens, channels=channels, mask=mask)
        batches = self._batches(call)
        features = call.merge([self._features(*batch, drop_path) for batch in batches])
        if not (self.training and torch.is_grad_enabled()):
            return features
        # DDP waits for a gradient of every parameter, so the ViTs that no image used get one of zero.
        used = torch.cat([keep for _, keep in batches]).any(0).tolist()
        idle = [p.flatten()[:0] for vit, ran in zip(self.vits, used, strict=True) if not ran for p in vit.parameters()]
        return features + torch.cat(idle).sum().to(features.dtype) if idle else features

    def prepare_tokens(self, x: Images, extra_tokens: ExtraTokens = None, **selection: Any) -> Any:
        """The input of each kept channel's ViT, by rising id: [B, m, L, D], or a list where shapes differ."""
        return self._by_image(self._parse(x, extra_tokens, **selection), VisionTransformer.prepare_tokens)

    def get_last_selfattention(self, x: Images, extra_tokens: ExtraTokens = None, **selection: Any) -> Any:
        """The last attention of each kept channel's ViT, by rising id: [B, m, H, L, L], or a list."""
        return self._by_image(self._parse(x, extra_tokens, **selection), VisionTransformer.get_last_selfattention)

    def get_intermediate_layers(
        self, x: Images, extra_tokens: ExtraTokens = None, n: int = 1, **selection: Any
    ) -> list[Any]:
        """For each of the last `n` blocks, [B, 1 + mN, D] or a list, as ChannelViT gives. Row 0 is `mlp` of the pooled
        CLS tokens; the normed patches of each kept channel follow, by rising id."""
        call = self._parse(x, extra_tokens, **selection)
        images = self._by_image(call, lambda vit, x: torch.stack(vit.get_intermediate_layers(x, n=n), 1))
        pool = torch.mean if self.pooling == "mean" else torch.amax
        rows = [  # from [m, n, L, D] to [n, 1 + mN, D]
            torch.cat([self.mlp(pool(one[:, :, :1], 0)), one[:, :, 1:].transpose(0, 1).flatten(1, 2)], 1)
            for one in images
        ]
        return [Call([]).merge([list(layer)]) for layer in zip(*rows, strict=True)]

    def _batches(self, call: Call) -> list[tuple[Tensor, Tensor]]:
        """Each group as images [B, C, H, W], and bool [B, C] of their channels."""
        placed = [self._placed(group) for group in call.groups]
        return [(x, group.keep if keep is None else keep) for group, (x, keep) in zip(call.groups, placed, strict=True)]

    def _shares(self, x: Tensor, keep: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each channel that has work, the images that keep it (on the host), and their planes [b, 1, H, W]."""
        for channel, marks in enumerate(keep.T):
            if len(images := marks.nonzero()[:, 0]):
                yield channel, images, x[:, channel, None].index_select(0, to_device(images, x.device))

    def _features(self, x: Tensor, keep: Tensor, drop_path: Tensor | None) -> Tensor:
        if not len(keep):
            return self.mlp(x.new_empty(0, self.embed_dim))
        found = []
        for channel, images, planes in self._shares(x, keep):
            own = None if drop_path is None else drop_path.chunk(self.in_chans, 1)[channel][to_device(images, x.device)]
            found.append(self.vits[channel](planes, drop_path=own))
        packed, absent = torch.cat(found), 0 if self.pooling == "mean" else -torch.inf
        slots = to_device(keep.T.flatten().nonzero()[:, 0], x.device)
        spread = packed.new_full((keep.numel(), self.embed_dim), absent).index_copy(0, slots, packed)
        spread = spread.unflatten(0, (self.in_chans, -1))
        if self.pooling == "max":
            return self.mlp(spread.amax(0))
        return self.mlp(spread.sum(0) / to_device(keep.sum(1, keepdim=True), x.device))

    def _by_image(self, call: Call, run: Callable[[Any, Tensor], Tensor]) -> Any:
        results = []
        for x, keep in self._batches(call):
            found: list[list[Tensor]] = [[] for _ in x]
            for channel, images, planes in self._shares(x, keep):
                for image, result in zip(images.tolist(), run(self.vits[channel], planes), strict=True):
                    found[image].append(result)
            results.append([torch.stack(channels) for channels in found])
        return call.merge(results)
