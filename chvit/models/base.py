"""`Backbone`: what every model declares about its input and its output, and how it plans a call."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from chvit.errors import InputError
from chvit.models.layers.calls import Call, ExtraTokens, Images, Parser, Selection, given_channels
from chvit.models.layers.intake import Placement, Sampler, rescale
from chvit.models.parts import first_weight
from chvit.models.saving import Saveable
from chvit_kernels.runtime import to_device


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

    num_features: int
    patch_size: int | None = None  # None for a model that takes its patches from a CNN

    def __init__(self, in_chans: int, names: Sequence[str] | None = None, input_drop: float = 0.0) -> None:
        super().__init__()
        if not isinstance(input_drop, int | float) or not 0 <= input_drop < 1:
            raise InputError(f"input_drop is {input_drop!r}; it needs to be at least 0 and less than 1")
        self.in_chans, self.channel_names, self.input_drop = in_chans, check_names(names, in_chans), input_drop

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

    def plan(
        self,
        x: Tensor | Selection,
        extra_tokens: ExtraTokens = None,
        *,
        channels: Any = None,
        mask: Any = None,
        patches: Tensor | None = None,
        generator: torch.Generator | None = None,
        static: bool = False,
    ) -> Any:
        """Draw the channels of a batch [B, m, H, W] and lay it out, for `model(x, plan=...)`. No pixel is read.

        This is the host's share of a call, and the rest can be compiled and captured. With `static`, the plan has the
        same shapes whatever the mask and the draw, at the cost of padding. A `Selection` stands for pixels yet to come.
        """
        parser = self._parser()._replace(like=None, generator=generator, static=static)
        if isinstance(x, Selection):
            return self._lay_out(x._replace(keep=parser.draw(x.keep)), patches)
        if not isinstance(x, Tensor):
            raise InputError(f"x is a {type(x).__name__}; a plan needs one batch, a tensor [B, C, H, W]")
        ((_, selection),) = parser.parse(x, self._official_ids(x, extra_tokens), channels, mask).parts
        return self._lay_out(selection, patches)

    def _planned(
        self,
        x: Images,
        extra_tokens: ExtraTokens = None,
        *,
        channels: Any = None,
        mask: Any = None,
        patches: Tensor | None = None,
        plan: Any = None,
    ) -> Call:
        """Any call form, as pixels with their plans."""
        if patches is not None and (plan is not None or not isinstance(x, Tensor)):
            raise InputError(
                "patches came with a plan or a list; give it to model.plan, or with one batch [B, m, H, W]"
            )
        if plan is None:
            call = self._parser().parse(x, self._official_ids(x, extra_tokens), channels, mask)
            return call._replace(parts=[(pixels, self._lay_out(own, patches, True)) for pixels, own in call.parts])
        if given_channels(extra_tokens, channels) is not None or mask is not None or not isinstance(x, Tensor):
            raise InputError("plan came with channels, mask or a list; it needs the batch [B, C, H, W] alone")
        self._parser().check(x)
        return Call([(x, plan)])

    def _parser(self) -> Parser:
        least_side, drop = self.patch_size or self.size_multiple, self.training and self.reads != "mixed"
        like, input_drop = first_weight(self), self.input_drop if drop else 0.0
        return Parser(self.in_chans, self.channel_names, least_side, like, self.sampling, input_drop)

    def _official_ids(self, x: Images, extra_tokens: ExtraTokens) -> ExtraTokens:
        """The official models that mix channels ignore `extra_tokens`. Its ids count only where planes are missing."""
        first = x[0] if isinstance(x, list | tuple) and x else x
        complete = isinstance(first, Tensor) and first.shape[1:-2] == (self.in_chans,)
        return None if self.reads == "mixed" and complete and isinstance(extra_tokens, Mapping) else extra_tokens

    def _lay_out(self, selection: Selection, patches: Tensor | None, shared: bool = False) -> Any:
        """The plan of a selection. One that is `shared` may serve other calls too, so nobody may change it."""
        if patches is not None:
            raise InputError(f"a {type(self).__name__} cannot leave patches out; patches needs a ChannelViT")
        source, keep = Placement.of(selection, self.in_chans, self.weight_device)
        on_host = keep is None or self.reads == "branches"
        return Placement(source, keep if on_host else to_device(keep, self.weight_device))  # type: ignore[arg-type]

    def _placed(self, pixels: Tensor, plan: Placement) -> Tensor:
        return plan.gather(pixels)

    def _mixed(self, pixels: Tensor, plan: Placement | None) -> Tensor:
        """The input of a filter over all channels. There, input dropout is ordinary dropout of whole planes."""
        x = pixels if plan is None else rescale(self._placed(pixels, plan), plan.keep)
        return F.dropout2d(x, self.input_drop) if self.training and self.input_drop else x


def check_names(names: Sequence[str] | None, in_chans: int) -> list[str] | None:
    if names is None:
        return None
    if isinstance(names, str) or len(names) != in_chans or not all(isinstance(name, str) for name in names):
        raise InputError(f"channel_names is {names!r}; it needs a list of {in_chans} names, one for each of in_chans")
    if len({name.casefold() for name in names}) != len(names):
        raise InputError(f"channel_names is {list(names)}; it needs names that differ in more than letter case")
    return list(names)
