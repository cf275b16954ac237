"""MultiViT: a single-channel ViT for each channel, and an MLP on their pooled features."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from chvit.errors import InputError
from chvit.models.baselines.vit import VisionTransformer
from chvit.models.layers.calls import Call, ExtraTokens, Images, available_planes
from chvit.models.transformer import Settings, Transformer, takes_settings
from chvit_kernels.runtime import to_device

_OF_THE_WHOLE = {"in_chans", "num_classes", "enable_sample", "hcs", "input_drop", "channel_names"}
_OF_THE_WHOLE |= {"pixel_mean", "pixel_std"}


class MultiViT(Transformer):
    """`pooling` is "mean" or "max", over the channels that an image keeps. Each ViT sees only the images that keep its
    channel."""

    reads = "branches"
    untraceable = "a MultiViT deals the images out to its ViTs on the host"

    @takes_settings
    def __init__(self, *official: Any, pooling: str = "mean", **keywords: Any) -> None:
        settings = Settings(*official, **keywords)
        super().__init__(settings)
        if pooling not in ("mean", "max"):
            raise InputError(f"pooling is {pooling!r}; it needs 'mean' or 'max'")
        self.pooling, self.hcs = pooling, settings.hcs
        one = {name: value for name, value in vars(settings).items() if name not in _OF_THE_WHOLE}
        self.vits: Any = nn.ModuleList(VisionTransformer(in_chans=1, **one) for _ in range(self.in_chans))
        width, hidden = self.embed_dim, int(self.embed_dim * settings.mlp_ratio)
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))
        self.head = settings.head()

    def _current(self) -> dict[str, Any]:
        return super()._current() | {"pooling": self.pooling}

    def drop_path_rates(self) -> list[float]:
        return [rate for vit in self.vits for rate in vit.drop_path_rates()]

    def forward(
        self, x: Images, extra_tokens: ExtraTokens = None, *, drop_path: Tensor | None = None, **selection: Any
    ) -> Tensor:
        """[B, D]. As officially, `head` is not applied. `drop_path` [B, C * 2 * depth] needs x as one batch."""
        call = self._planned(x, extra_tokens, **selection)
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
        return self._by_image(self._planned(x, extra_tokens, **selection), VisionTransformer.prepare_tokens)

    def get_last_selfattention(self, x: Images, extra_tokens: ExtraTokens = None, **selection: Any) -> Any:
        """The last attention of each kept channel's ViT, by rising id: [B, m, H, L, L], or a list."""
        return self._by_image(self._planned(x, extra_tokens, **selection), VisionTransformer.get_last_selfattention)

    def get_intermediate_layers(
        self, x: Images, extra_tokens: ExtraTokens = None, n: int = 1, **selection: Any
    ) -> list[Any]:
        """For each of the last `n` blocks, [B, 1 + mN, D] or a list, as ChannelViT gives. Row 0 is `mlp` of the pooled
        CLS tokens; the normed patches of each kept channel follow, by rising id."""
        call = self._planned(x, extra_tokens, **selection)
        images = self._by_image(call, lambda vit, x: torch.stack(vit.get_intermediate_layers(x, n=n), 1))
        pool = torch.mean if self.pooling == "mean" else torch.amax
        rows = [  # from [m, n, L, D] to [n, 1 + mN, D]
            torch.cat([self.mlp(pool(one[:, :, :1], 0)), one[:, :, 1:].transpose(0, 1).flatten(1, 2)], 1)
            for one in images
        ]
        return [Call([]).merge([list(layer)]) for layer in zip(*rows, strict=True)]

    def _batches(self, call: Call) -> list[tuple[Tensor, Tensor]]:
        """Each part as images [B, C, H, W], and bool [B, C] on the host of their channels."""
        placed = [(self._placed(pixels, plan), plan.keep) for pixels, plan in call.parts]
        return [(x, available_planes(keep, *x.shape[:2])) for x, keep in placed]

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
