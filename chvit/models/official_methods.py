"""What ChannelViT and ViT offer beside `forward`: the official methods."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chvit.errors import InputError
from chvit.models.layers.calls import Call, ExtraTokens, Images
from chvit.models.layers.encoder import Encoder
from chvit.models.layers.readout import GatedPool
from chvit.models.layers.sequences import Packed, join, pack
from chvit.models.transformer import Settings, Transformer
from chvit_kernels.runtime import cast, wide


class OfficialMethods(Transformer):
    """For a model that embeds a call as packed tokens, encodes them with `blocks`, and reads CLS.

    A sequence opens with `num_extra_tokens` rows: CLS, then the `memory_tokens` rows of `memory`.
    """

    patch_embed: Any
    cls_token: nn.Parameter
    pos_embed: nn.Parameter
    norm: nn.Module

    def embed_packed(self, call: Call) -> tuple[Tensor, Packed]:
        """The tokens [T, D] of a planned call, and their sequences."""
        raise NotImplementedError

    def encode_packed(self, tokens: Tensor, sequences: Packed, drop_path: Tensor | None = None, n: int = 1) -> Tensor:
        """Packed tokens -> each image's normed CLS tokens after the last `n` blocks, [B, n * D]. With `gated_pool`,
        the last is gated."""
        found = self.blocks(tokens, sequences, self.norm, n, first_only=not self.gated_pool, drop_path=drop_path)
        if self.gated_pool:
            found = [*map(sequences.first, found[:-1]), self.pool(found[-1], sequences, self.num_extra_tokens)]
        return sequences.by_image(found[0] if n == 1 else torch.cat(found, 1))

    def _read(self, rows: Tensor, sequences: Packed) -> Tensor:
        """Each image's features, from the normed output [T, D] of the last block."""
        features = self.pool(rows, sequences, self.num_extra_tokens) if self.gated_pool else sequences.first(rows)
        return sequences.by_image(features)

    def packed_tokens(self, x: Images, extra_tokens: ExtraTokens = None, **selection: Any) -> tuple[Tensor, Packed]:
        """Any call form as packed tokens. As officially, a user's own `prepare_tokens` takes effect."""
        if not self._is_overridden("prepare_tokens"):
            return self.embed_packed(self._planned(x, extra_tokens, **selection))
        if getattr(self, "attention", None) == "isolated":
            raise InputError(
                "prepare_tokens was overridden, so the model cannot tell which image a plane is from; run the blocks "
                'yourself, or use attention="full"'
            )
        given = {name: value for name, value in selection.items() if value is not None}
        tokens = self.prepare_tokens(x, *([] if extra_tokens is None else [extra_tokens]), **given)
        return pack(tokens) if isinstance(tokens, Tensor) else join([pack(one[None]) for one in tokens])

    def prepare_tokens(self, x: Images, extra_tokens: ExtraTokens = None, **selection: Any) -> Any:
        """The input of the first block: [B, L, D], or a list of [L, D] where lengths differ."""
        tokens, sequences = self.embed_packed(self._planned(x, extra_tokens, **selection))
        return sequences.unpack(tokens.to(self.pos_embed.dtype))

    def get_intermediate_layers(
        self, x: Images, extra_tokens: ExtraTokens = None, n: int = 1, **selection: Any
    ) -> list[Any]:
        """The normed tokens after each of the last `n` blocks, each shaped as by `prepare_tokens`."""
        tokens, sequences = self.packed_tokens(x, extra_tokens, **selection)
        return [sequences.unpack(rows) for rows in self.blocks(tokens, sequences, self.norm, n)]

    def get_last_selfattention(self, x: Images, extra_tokens: ExtraTokens = None, **selection: Any) -> Any:
        """The last block's attention: [B, H, L, L], or a list of [H, L, L] where lengths differ."""
        rows, sequences = self.packed_tokens(x, extra_tokens, **selection)
        last: Any = self.blocks[-1]
        rows = self.blocks[:-1](rows, sequences, nn.Identity())[0] if len(self.blocks) > 1 else rows
        if sequences.axial is not None:
            each = sequences.masked(last.norm1(rows.to(self.pos_embed.dtype)))
            maps = [last.attn(each[at][0], sees=each[at][1])[1][0] for at in sequences.numbers().tolist()]
            return torch.stack(maps) if len({one.shape for one in maps}) == 1 else maps
        before = sequences.unpack(rows.to(self.pos_embed.dtype))
        if isinstance(before, Tensor):
            return last(before, return_attention=True)
        return [last(one, return_attention=True) for one in before]

    # As in the official models, the patch embedding holds the switch of channel sampling.
    @property  # type: ignore[override]
    def hcs(self) -> str | None:
        return self.patch_embed.hcs

    @hcs.setter
    def hcs(self, mode: str | None) -> None:
        self.patch_embed.hcs = mode

    @property
    def sampling(self) -> str | None:
        try:
            return self.patch_embed.sampling
        except AttributeError:
            raise InputError(
                f"patch_embed was replaced by a {type(self.patch_embed).__name__}, which cannot pack tokens; replace "
                "patch_embed.proj instead, or override prepare_tokens in a subclass"
            ) from None

    def __setattr__(self, name: str, value: Any) -> None:
        """Official code keeps its blocks in a plain list of modules."""
        if name == "blocks" and type(value) in (nn.ModuleList, nn.Sequential):
            value = Encoder(value)
        super().__setattr__(name, value)

    def _alike(self, *by_channel: Tensor) -> bool:
        """Whether the pixel statistics and these weights [C, ...] are the same for every channel."""
        same_weights = all(bool((weights == weights[:1]).all()) for weights in by_channel)
        return same_weights and all(len(set(values)) == 1 for values in self.statistics or ())

    def _add_memory_and_pool(self, settings: Settings, memory_tokens: int, gated_pool: bool) -> None:
        """They are drawn after the blocks, so a seed gives the same tables and blocks with and without them."""
        if isinstance(memory_tokens, bool) or not isinstance(memory_tokens, int | np.integer) or memory_tokens < 0:
            raise InputError(f"memory_tokens is {memory_tokens!r}; it needs a whole number of 0 or more")
        if not isinstance(gated_pool, bool):
            raise InputError(f"gated_pool is {gated_pool!r}; it needs True or False")
        self.memory_tokens, self.num_extra_tokens = int(memory_tokens), 1 + int(memory_tokens)
        self.gated_pool = gated_pool
        if memory_tokens:
            self.memory = settings.table(memory_tokens)
        if gated_pool:
            self.pool = GatedPool(settings.embed_dim, settings.num_heads)

    def _extras(self) -> Tensor:
        """CLS and the memory tokens, without positions: [1, E, D]."""
        return torch.cat([self.cls_token, self.memory], 1) if self.memory_tokens else self.cls_token

    def _extra_positions(self, first: Tensor) -> Tensor:
        """What the first row [1, D] of the position table adds to them, [E, D]. Memory tokens have no position."""
        return F.pad(first, (0, 0, 0, self.memory_tokens)) if self.memory_tokens else first

    def _table(self) -> Tensor:
        """The stored position table [1 + g * g, D], in float32 at least, for `embed_packed`."""
        if self._is_overridden("interpolate_pos_encoding"):
            raise InputError(
                "interpolate_pos_encoding was overridden, and the fused embedding does not call it; override "
                "prepare_tokens too, and add the positions there"
            )
        return cast(self.pos_embed.squeeze(0), wide(self.pos_embed.dtype))

    def _is_overridden(self, method: str) -> bool:
        return method in self.__dict__ or not getattr(type(self), method).__module__.startswith("chvit.")
