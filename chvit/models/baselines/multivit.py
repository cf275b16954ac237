"""MultiViT: a single-channel ViT for each channel, and an MLP on their pooled features."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from chvit.errors import InputError
from chvit.models.baselines.baseline import Baseline
from chvit.models.baselines.vit import VisionTransformer
from chvit.models.channelvit.model import ExtraTokens, Images
from chvit.models.layers.dense import Batches, Dense, drop_channels
from chvit.models.layers.encoder import NormLayer
from chvit_kernels.runtime import to_device


class MultiViT(Baseline):
    """`pooling` is "mean" or "max", over the channels that an image keeps. Each ViT sees only the images that keep its
    channel."""

    def __init__(self, *sizes: Any, pooling: str = "mean", **keywords: Any) -> None:
        if pooling not in ("mean", "max"):
            raise InputError(f"pooling is {pooling!r}; it needs 'mean' or 'max'")
        super().__init__(*sizes, **keywords)
        self.pooling = pooling

    def _build(self, norm_layer: NormLayer) -> None:
        sizes: dict[str, Any] = {**self._sizes, "in_chans": 1, "norm_layer": norm_layer}
        width = self.embed_dim
        self.vits = nn.ModuleList(VisionTransformer(**sizes) for _ in range(self.in_chans))
        hidden = int(width * sizes["mlp_ratio"])
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))

    @property
    def config(self) -> dict[str, Any]:  # type: ignore[override]
        return super().config | {"pooling": self.pooling}

    def forward(self, x: Images, extra_tokens: ExtraTokens = None, *, channels: Any = None, mask: Any = None) -> Tensor:
        """[B, D]. As officially, `head` is not applied."""
        batches = self._read(x, extra_tokens, channels=channels, mask=mask)
        features = batches.merge([self._features(part) for part in batches.parts])
        if not (self.training and torch.is_grad_enabled()):
            return features
        # DDP waits for a gradient of every parameter, so the ViTs that no image used get one of zero.
        used = torch.cat([part.marks() for part in batches.parts]).any(0).tolist()
        idle = [p.flatten()[:0] for vit, ran in zip(self.vits, used, strict=True) if not ran for p in vit.parameters()]
        return features + torch.cat(idle).sum().to(features.dtype) if idle else features

    def prepare_tokens(self, x: Images, extra_tokens: ExtraTokens = None, **selection: Any) -> Any:
        """The input of each kept channel's ViT, by rising id: [B, m, L, D], or a list where shapes differ."""
        return self._by_image(self._read(x, extra_tokens, **selection), VisionTransformer.prepare_tokens)

    def get_last_selfattention(self, x: Images, extra_tokens: ExtraTokens = None, **selection: Any) -> Any:
        """The last attention of each kept channel's ViT, by rising id: [B, m, H, L, L], or a list."""
        return self._by_image(self._read(x, extra_tokens, **selection), VisionTransformer.get_last_selfattention)

    def get_intermediate_layers(
        self, x: Images, extra_tokens: ExtraTokens = None, n: int = 1, **selection: Any
    ) -> list[Any]:
        """For each of the last `n` blocks, [B, 1 + mN, D] or a list, as ChannelViT gives. Row 0 is `mlp` of the pooled
        CLS tokens; the normed patches of each kept channel follow, by rising id."""
        batches = self._read(x, extra_tokens, **selection)
        images = self._by_image(batches, lambda vit, x: torch.stack(vit.get_intermediate_layers(x, n=n), 1))
        pool = torch.mean if self.pooling == "mean" else torch.amax
        rows = [  # from [m, n, L, D] to [n, 1 + mN, D]
            torch.cat([self.mlp(pool(one[:, :, :1], 0)), one[:, :, 1:].transpose(0, 1).flatten(1, 2)], 1)
            for one in images
        ]
        return [Batches([]).merge([list(layer)]) for layer in zip(*rows, strict=True)]

    def _read(self, x: Images, extra_tokens: ExtraTokens, *, channels: Any = None, mask: Any = None) -> Batches:
        batches = super()._read(x, extra_tokens, channels=channels, mask=mask)
        if not (self.training and self.input_drop):
            return batches
        return batches._replace(parts=[Dense(p.x, drop_channels(p.marks(), self.input_drop)) for p in batches.parts])

    def _shares(self, part: Dense) -> Iterator[tuple[Any, Tensor, Tensor]]:
        """Each ViT that has work, the images that keep its channel (on the host), and their planes [b, 1, H, W]."""
        for channel, (vit, marks) in enumerate(zip(self.vits, part.marks().T, strict=True)):
            if len(images := marks.nonzero()[:, 0]):
                yield vit, images, part.x[:, channel, None].index_select(0, to_device(images, part.x.device))

    def _features(self, part: Dense) -> Tensor:
        device, keep = part.x.device, part.marks()
        if not len(keep):
            return self.mlp(part.x.new_empty(0, self.embed_dim))
        packed = torch.cat([vit(planes) for vit, _, planes in self._shares(part)])
        absent = 0 if self.pooling == "mean" else -torch.inf
        slots = to_device(keep.T.flatten().nonzero()[:, 0], device)
        spread = packed.new_full((keep.numel(), self.embed_dim), absent).index_copy(0, slots, packed)
        spread = spread.unflatten(0, (self.in_chans, -1))
        if self.pooling == "max":
            return self.mlp(spread.amax(0))
        return self.mlp(spread.sum(0) / to_device(keep.sum(1, keepdim=True), device))

    def _by_image(self, batches: Batches, run: Callable[[Any, Tensor], Tensor]) -> Any:
        results = []
        for part in batches.parts:
            found: list[list[Tensor]] = [[] for _ in part.x]
            for vit, images, planes in self._shares(part):
                for image, result in zip(images.tolist(), run(vit, planes), strict=True):
                    found[image].append(result)
            results.append([torch.stack(channels) for channels in found])
        return batches.merge(results)
