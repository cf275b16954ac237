"""How ChannelViT and ViT give their patch tokens: by plane, as a feature map, and from the blocks on the way."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from chvit.errors import InputError
from chvit.models.layers.calls import Call, ExtraTokens, Images
from chvit.models.layers.plan import plans_in_graph
from chvit.models.layers.readout import PatchTokens
from chvit.models.layers.sequences import Packed, join
from chvit.models.official_methods import OfficialMethods


class TokenMethods(OfficialMethods):
    has_patch_tokens = True

    def _places(self, call: Call, sequences: Packed, length: int) -> tuple[Tensor, ...]:
        """For each plane of `length` tokens: its first row, then the last three fields of `PatchTokens`."""
        raise NotImplementedError

    def forward_tokens(
        self, x: Images, extra_tokens: ExtraTokens = None, *, drop_path: Tensor | None = None, **selection: Any
    ) -> Any:
        """`forward`, with the final normed patch tokens of each kept plane, as `PatchTokens`.

        Batches of several sizes make one pass too, and give a list with the `PatchTokens` of each.
        """
        call = self._call_for_planes(x, extra_tokens, **selection)
        if isinstance(x, Tensor) or len(self._grids(x)) == 1 or x[0].dim() == 3:
            tokens, sequences = self.embed_packed(call)
            (rows,) = self.blocks(tokens, sequences, self.norm, drop_path=drop_path)
            return self._by_plane(call, rows, sequences, self._one_grid(x))
        calls = [Call([part]) for part in call.parts]
        parts = [self.embed_packed(own) for own in calls]
        tokens, sequences = join(parts, padded=plans_in_graph())
        (rows,), found, before = self.blocks(tokens, sequences, self.norm, drop_path=drop_path), [], 0
        for batch, own, (own_tokens, own_sequences) in zip(x, calls, parts, strict=True):
            at = sequences.cu_seqlens[before] + torch.arange(own_tokens.shape[0], device=rows.device)
            own_rows = rows.index_select(0, at.clamp(max=rows.shape[0] - 1))
            found.append(self._by_plane(own, own_rows, own_sequences, self._one_grid(batch)))
            before += own_sequences.cu_seqlens.shape[0] - 1
        return found

    def _call_for_planes(self, x: Images, extra_tokens: ExtraTokens = None, **selection: Any) -> Call:
        if self._is_overridden("prepare_tokens"):
            raise InputError(
                "prepare_tokens was overridden, so the model cannot tell which plane a token is from; use "
                "get_intermediate_layers"
            )
        return self._planned(x, extra_tokens, **selection)

    def _by_plane(self, call: Call, rows: Tensor, sequences: Packed, grid: tuple[int, int]) -> PatchTokens:
        chosen = getattr(call.parts[0][1], "chosen", None)
        length = grid[0] * grid[1] if chosen is None else chosen.shape[1]
        return PatchTokens.read(self._read(rows, sequences), rows, length, *self._places(call, sequences, length))

    def _other_output(self, output: str, *arguments: Any, **keywords: Any) -> Any:
        """DDP and FSDP2 keep gradients in step only for what goes through `forward`."""
        if output not in ("tokens", "feature_map"):
            raise InputError(f"output is {output!r}; it needs 'features', 'tokens' or 'feature_map'")
        return (self.forward_tokens if output == "tokens" else self.feature_map)(*arguments, **keywords)

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | Sequence[int] | None = None,
        return_prefix_tokens: bool = False,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
        **selection: Any,
    ) -> Any:
        """As in timm: the final normed tokens, and the outputs of the last `indices` blocks or of those listed.

        "NCHW" gives each as a `feature_map`, and "NLC" as the patch tokens of `get_intermediate_layers`.
        """
        depth, extra = len(self.blocks), self.num_extra_tokens
        asked = (
            list(indices) if isinstance(indices, Sequence) else [*range(-(depth if indices is None else indices), 0)]
        )
        if not asked or not all(-depth <= index < depth for index in asked):
            raise InputError(f"indices is {indices}; it needs a count of 1 to {depth}, or a list of blocks' numbers")
        if output_fmt not in ("NCHW", "NLC"):
            raise InputError(f"output_fmt is {output_fmt!r}; it needs 'NCHW' or 'NLC'")
        taken, call = sorted({index % depth for index in asked}), self._call_for_planes(x, **selection)
        blocks: Any = self.blocks[: taken[-1] + 1 if stop_early else depth]
        blocks.checkpointing, blocks.bfloat16_stream = self.blocks.checkpointing, self.blocks.bfloat16_stream
        tokens, sequences = self.embed_packed(call)
        outputs = blocks(tokens, sequences, nn.Identity(), len(blocks) - taken[0])

        def sliced(rows: Tensor, part: slice) -> Any:
            each = sequences.unpack(rows)
            return each[:, part] if isinstance(each, Tensor) else [one[part] for one in each]

        found = []
        for index in taken:
            rows = outputs[index - taken[0]].to(self.pos_embed.dtype)
            rows, grid = self.norm(rows) if norm else rows, self._one_grid(x)
            if output_fmt == "NLC":
                patches = sliced(rows, slice(extra, None))
            else:
                patches = self._by_plane(call, rows, sequences, grid).mean_over_channels().mT.unflatten(2, grid)
            found.append((patches, sliced(rows, slice(extra))) if return_prefix_tokens else patches)
        if intermediates_only:
            return found
        return sequences.unpack(self.norm(outputs[-1].to(self.pos_embed.dtype))), found

    def feature_map(self, x: Images, extra_tokens: ExtraTokens = None, **keywords: Any) -> Tensor:
        """The final patch tokens on their grid, averaged over each image's kept channels: [B, D, H // P, W // P]."""
        if keywords.get("patches") is not None or getattr(keywords.get("plan"), "chosen", None) is not None:
            raise InputError("a feature map needs every patch; leave out patches, or use forward_tokens")
        found, grid = self.forward_tokens(x, extra_tokens, **keywords), self._one_grid(x)
        return found.mean_over_channels().mT.unflatten(2, grid)

    def _grids(self, x: Images) -> list[tuple[int, int]]:
        """The different grids of patches in a parsed call. An empty list has one patch, as when parsed."""
        size, grids = self.patch_size, []
        for part in [x] if isinstance(x, Tensor) else x:
            if (grid := (part.shape[-2] // size, part.shape[-1] // size)) not in grids:
                grids.append(grid)
        return grids or [(1, 1)]

    def _one_grid(self, x: Images) -> tuple[int, int]:
        (down, across), *others = self._grids(x)
        if others:
            raise InputError(
                f"x has images of {down} x {across} and of {others[0][0]} x {others[0][1]} patches; these tokens need "
                "one size. forward_tokens takes a list of batches [B, m, H, W], one for each size"
            )
        return down, across
