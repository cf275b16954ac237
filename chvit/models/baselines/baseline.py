"""What ViT, MultiViT and FAN share: ChannelViT's keywords, its config and its treatment of raw pixels."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from chvit.errors import InputError
from chvit.models.channelvit.model import ExtraTokens, Images
from chvit.models.channelvit.patch_embed import _statistics
from chvit.models.layers import inputs
from chvit.models.layers.dense import Batches, Dense, FixedChannels
from chvit.models.layers.encoder import Encoder, NormLayer, init_linear
from chvit.models.saving import Saveable
from chvit_kernels.patch_embed.op import RAW_DTYPES


class Baseline(FixedChannels, Saveable):
    """The keywords are `ChannelVisionTransformer`'s. `input_drop` is the rate of dropout on whole input channels."""

    head: nn.Module

    def __init__(
        self,
        img_size: int | Sequence[int] = 224,
        patch_size: int = 16,
        in_chans: int = 3,
        num_classes: int = 0,
        embed_dim: int = 768,
        depth: int = 12,
        num_heads: int = 12,
        mlp_ratio: float = 4.0,
        qkv_bias: bool = False,
        qk_scale: float | None = None,
        drop_rate: float = 0.0,
        attn_drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        norm_layer: NormLayer = nn.LayerNorm,
        enable_sample: bool | None = None,
        *,
        input_drop: float = 0.0,
        hcs: str | None = None,
        channel_names: Sequence[str] | None = None,
        pixel_mean: Sequence[float] | None = None,
        pixel_std: Sequence[float] | None = None,
        grad_checkpointing: bool = False,
        layer_scale: float | None = None,
    ) -> None:
        super().__init__()
        side = inputs.check_sizes(img_size, patch_size, in_chans=in_chans, embed_dim=embed_dim)
        if hcs is not None and enable_sample is False:
            raise InputError(f"hcs is {hcs!r} and enable_sample is False; give one of the two")
        self._set_channels(in_chans, channel_names, hcs or ("batch" if enable_sample else None), input_drop)
        self.img_size, self.patch_size = side, patch_size
        self.num_features = self.embed_dim = self.out_dim = embed_dim
        self._sizes: dict[str, Any] = {
            "img_size": side, "patch_size": patch_size, "in_chans": in_chans, "embed_dim": embed_dim, "depth": depth,
            "num_heads": num_heads, "mlp_ratio": mlp_ratio, "qkv_bias": qkv_bias, "qk_scale": qk_scale,
            "drop_rate": drop_rate, "attn_drop_rate": attn_drop_rate, "drop_path_rate": drop_path_rate,
            "layer_scale": layer_scale,
        }  # fmt: skip
        self.statistics = _statistics(pixel_mean, pixel_std, in_chans)
        # Kept as the bits of float32, which `model.half()` would round if they were stored as floats.
        bits = None if self.statistics is None else torch.tensor(self.statistics, dtype=torch.float32).view(torch.int32)
        self.register_buffer("statistics_bits", bits, persistent=False)
        self._build(norm_layer)
        self.head = nn.Linear(embed_dim, num_classes).apply(init_linear) if num_classes else nn.Identity()
        self.grad_checkpointing = grad_checkpointing

    def _build(self, norm_layer: NormLayer) -> None:
        """Make every part but the head."""
        raise NotImplementedError

    def _encoder(self, norm_layer: NormLayer, **changes: Any) -> Encoder:
        sizes = self._sizes | changes
        return Encoder.build(
            self.embed_dim, sizes["depth"], sizes["num_heads"], sizes["drop_path_rate"], norm_layer=norm_layer,
            drop=sizes["drop_rate"], attn_drop=sizes["attn_drop_rate"],
            **{name: sizes[name] for name in ("mlp_ratio", "qkv_bias", "qk_scale", "layer_scale")},
        )  # fmt: skip

    @property
    def grad_checkpointing(self) -> bool:
        return any(module.checkpointing for module in self.modules() if isinstance(module, Encoder))

    @grad_checkpointing.setter
    def grad_checkpointing(self, on: bool) -> None:
        for module in self.modules():
            if isinstance(module, Encoder):
                module.checkpointing = on

    @property
    def config(self) -> dict[str, Any]:  # type: ignore[override]
        """The keywords that build this model as it is now, with `norm_eps` for `norm_layer`."""
        norm = next(module for name, module in self.named_modules() if name.endswith(".norm1"))
        if type(norm) is not nn.LayerNorm:
            raise InputError(f"norm_layer is {type(norm).__name__}; only nn.LayerNorm can be saved. Use state_dict()")
        mean, std = self.statistics or (None, None)
        return self._sizes | {
            "num_classes": getattr(self.head, "out_features", 0), "norm_eps": norm.eps, "hcs": self.hcs,
            "input_drop": self.input_drop, "channel_names": self.channel_names, "pixel_mean": mean, "pixel_std": std,
        }  # fmt: skip

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        keywords = dict(config)
        keywords.setdefault("norm_layer", partial(nn.LayerNorm, eps=keywords.pop("norm_eps", 1e-6)))
        return cls(**keywords)

    def _read(self, x: Images, extra_tokens: ExtraTokens, *, channels: Any = None, mask: Any = None) -> Batches:
        """Any call form as normalised batches, with their channels drawn."""
        batches = self._batches(x, extra_tokens, channels, mask, self.patch_size)
        return Batches([Dense(self._normalised(part.x), part.keep) for part in batches.parts], batches.images)

    def _normalised(self, x: Tensor) -> Tensor:
        dtype, raw = next(self.parameters()).dtype, x.dtype in RAW_DTYPES
        if not x.is_floating_point() and not raw:
            raise InputError(f"x is {x.dtype}; it needs floating-point, uint8 or uint16 pixels")
        if isinstance(self.statistics_bits, Tensor):
            mean, std = self.statistics_bits.view(torch.float32)[..., None, None]
            x = (x.to(torch.promote_types(dtype, torch.float32)) - mean) / std
        elif raw:
            raise InputError(
                f"x is {x.dtype}; it needs normalised floating-point pixels, "
                "or a model built with pixel_mean and pixel_std"
            )
        return x.to(dtype)
