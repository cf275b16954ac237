"""`Backbone`: what every model declares about the input that it takes and the output that it gives."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from chvit.errors import InputError
from chvit.models.layers.calls import Call, ExtraTokens, Group, Images, Parser
from chvit.models.layers.fusing import first_weight
from chvit.models.layers.intake import Placement, Sampler, drop_channels, place, rescale
from chvit.models.saving import Saveable
from chvit.sampling import check_mode, sample_channels


class Backbone(Sampler, Saveable):
    """The commands know a model by these declarations alone.

    `gives` is what `forward` returns: "features" [B, D], "logits" [B, K] or "masks" [B, K, H, W].

    `reads` is how it takes channels: as "tokens" of their own, in "branches" of their own, or "mixed" by one filter.
    The first two leave an absent channel out; the last zeroes it and scales the m others by C / m.
    """

    gives: ClassVar[Literal["features", "logits", "masks"]]
    reads: ClassVar[Literal["tokens", "branches", "mixed"]] = "mixed"
    size_multiple: ClassVar[int] = 1  # of an image's sides
    untraceable: ClassVar[str | None] = None  # why it can be neither compiled whole nor captured
    has_patch_tokens: ClassVar[bool] = False  # it has `forward_tokens` and `feature_map`

    in_chans: int
    num_features: int
    channel_names: list[str] | None = None
    patch_size: int | None = None  # None for a model that takes its patches from a CNN
    input_drop = 0.0

    def _set_channels(
        self, in_chans: int, names: Sequence[str] | None = None, hcs: str | None = None, input_drop: float = 0.0
    ) -> None:
        check_mode(hcs)
        if not isinstance(input_drop, int | float) or not 0 <= input_drop < 1:
            raise InputError(f"input_drop is {input_drop!r}; it needs to be at least 0 and less than 1")
        self.in_chans, self.channel_names = in_chans, check_names(names, in_chans)
        self.hcs, self.input_drop = hcs, input_drop

    @property
    def weight_device(self) -> torch.device:
        return first_weight(self).device

    @property
    def native_size(self) -> int | Sequence[int]:
        """The size of the images that it was made for."""
        return self._keywords.get("input_size") or self._keywords["img_size"]

    @property
    def channels_are_alike(self) -> bool:
        """Whether any channel can stand for any other, so that `with_channels` fits the model to any stains."""
        return False

    def forward_features(self, x: Tensor, *args: Any, **keywords: Any) -> Tensor:
        """What a classifier reads: [B, num_features]. It takes the arguments of `forward`."""
        return self(x, *args, **keywords)

    def drop_path_rates(self) -> list[float]:
        """The rates of the R branches whose factors `forward` takes as `drop_path` [B, R]; none if it draws them."""
        return []

    def lay_out(self, keep: Tensor, source: Tensor, side: int, capacity: int = 0, patches: Tensor | None = None) -> Any:
        """The host's share of a call on a stack of planes [K, side, side], as tensors. `arguments` does the rest.

        Channel c of image b is plane `source[b, c]`, where bool `keep[b, c]`. The tensors have the same shapes for
        any `keep` of B images and at most `capacity` planes. A model that reads "tokens" also takes `patches`, int64
        [K, V] on the host: the numbers of the patches that each plane of the stack keeps.
        """
        self._refuse_patches(patches)
        return Placement(source, keep).to(self.weight_device)

    def arguments(self, planes: Tensor, layout: Any) -> tuple[Tensor, dict[str, Any]]:
        """`x` and the keywords of `forward` for normalised planes. This and that call can be compiled and captured."""
        return rescale(layout.gather(planes), layout.keep), {}

    def _refuse_patches(self, patches: Tensor | None) -> None:
        if patches is not None:
            raise InputError(f"a {type(self).__name__} cannot leave patches out; patches needs a ChannelViT")

    def _parser(self, generator: torch.Generator | None = None) -> Parser:
        draw = partial(self._draw, generator=generator) if self.sampling or self._drops_channels else None
        least_side = self.patch_size or self.size_multiple
        return Parser(self.in_chans, self.channel_names, least_side, first_weight(self), draw)

    def _parse(self, x: Images, extra_tokens: ExtraTokens = None, *, channels: Any = None, mask: Any = None) -> Call:
        first = x[0] if isinstance(x, list | tuple) and x else x
        # The official models that mix channels ignore `extra_tokens`. Its ids count only where planes are missing.
        if self.reads == "mixed" and isinstance(first, Tensor) and first.shape[1:-2] == (self.in_chans,):
            extra_tokens = None if isinstance(extra_tokens, Mapping) else extra_tokens
        return self._parser().parse(x, extra_tokens, channels, mask)

    @property
    def _drops_channels(self) -> bool:
        return self.training and self.input_drop > 0 and self.reads != "mixed"

    def _draw(self, available: Tensor, generator: torch.Generator | None = None) -> Tensor:
        keep = sample_channels(available, self.sampling, generator)
        return drop_channels(keep, self.input_drop) if self._drops_channels else keep

    def _placed(self, group: Group) -> tuple[Tensor, Tensor | None]:
        return place(group, self.in_chans)

    def _mixed(self, group: Group) -> Tensor:
        """The input of a filter over all channels. There, input dropout is ordinary dropout of whole planes."""
        x = rescale(*self._placed(group))
        return F.dropout2d(x, self.input_drop) if self.training and self.input_drop else x


def check_names(names: Sequence[str] | None, in_chans: int) -> list[str] | None:
    if names is None:
        return None
    if isinstance(names, str) or len(names) != in_chans or not all(isinstance(name, str) for name in names):
        raise InputError(f"channel_names is {names!r}; it needs a list of {in_chans} names, one for each of in_chans")
    if len({name.casefold() for name in names}) != len(names):
        raise InputError(f"channel_names is {list(names)}; it needs names that differ in more than letter case")
    return list(names)
