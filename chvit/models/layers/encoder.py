"""The stack of blocks that every model shares, over flat tokens [T, D]."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from chvit.errors import InputError
from chvit.models.layers.block import Block, Mlp, NextNorm, draw_drop_path
from chvit.models.layers.fusing import add_norm, fusable, is_plain
from chvit.models.layers.plain_run import plain_run
from chvit.models.layers.sequences import Packed, Sequences
from chvit.models.parts import first_weight
from chvit_kernels import blocks as kernels
from chvit_kernels import use_backend
from chvit_kernels.backends import current_backend
from chvit_kernels.runtime import autocast_dtype

_NO_DROP_PATH = nn.Identity()


def init_linear(module: nn.Module) -> None:
    """For `Module.apply`: weights from a truncated normal, biases from zero."""
    if isinstance(module, nn.Linear):
        nn.init.trunc_normal_(module.weight, std=0.02)
        if module.bias is not None:
            nn.init.zeros_(module.bias)


def _next_norm(block: Any, following: Any, scale: Tensor | None) -> NextNorm | None:
    """If `block` may apply the first norm of `following`. Hooks rule it out, and so FSDP, which shards by them."""
    if not (is_plain(block, Block) and is_plain(following, Block) and fusable(following.norm1, nn.LayerNorm)):
        return None
    parameters = block.mlp.for_kernel(block.ls2) if is_plain(block.mlp, Mlp) else None
    return None if parameters is None else NextNorm(following.norm1, scale, parameters)


def _drop_path_of(block: nn.Module) -> Any:
    """The block may lie inside a wrapper."""
    if (own := block._modules.get("drop_path")) is not None:
        return own
    return next((part.drop_path for part in block.modules() if isinstance(part, Block)), _NO_DROP_PATH)


class Carry(NamedTuple):
    """What one block hands to the next: the stream, and either the `branch` that is still to be added to it with the
    drop-path factors `scale`, or the next block's first norm of it."""

    stream: Tensor
    branch: Any = None
    scale: Tensor | None = None
    normed: Tensor | None = None

    def finish(self, norm: nn.Module) -> Tensor:
        """Under autocast the official model's last norm gives float32, so this one is not cast down."""
        branch, kind = self.branch.to(first_weight(norm, self.stream).dtype), self.stream.device.type
        # Only where it is needed: a strict export with this region in it cannot be loaded again.
        with torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else contextlib.nullcontext():
            return add_norm(norm, branch, self.stream, self.scale)[0]


class Encoder(nn.ModuleList):
    """The blocks. `checkpointing` recomputes each in the backward pass instead of keeping its activations.
    `trim_last` lets the last block compute no more than the first rows need, when only they are asked for.
    `bfloat16_stream` rounds the residual stream to bfloat16 wherever the layers compute in it."""

    checkpointing = False
    trim_last = True
    bfloat16_stream = False

    @classmethod
    def build(
        cls, dim: int, depth: int, num_heads: int, drop_path_rate: float = 0.0, kind: type[Block] = Block, **block: Any
    ) -> "Encoder":
        """`block` holds further keywords of `kind`. The drop-path rate rises linearly over the blocks."""
        if depth < 1:
            raise InputError(f"depth is {depth}; it needs to be 1 or more")
        if not 0 <= drop_path_rate < 1:
            raise InputError(f"drop_path_rate is {drop_path_rate}; it needs to be at least 0 and less than 1")
        if block.get("attn_drop"):
            warnings.warn("with attn_drop_rate > 0, attention trains on the torch backend, not fused", stacklevel=3)
        rates = [drop_path_rate * index / max(depth - 1, 1) for index in range(depth)]
        return cls(kind(dim, num_heads, drop_path=rate, **block) for rate in rates).apply(init_linear)

    def drop_path_rates(self) -> list[float]:
        """The rates in force, for each block's attention and MLP in turn; none where all are 0."""
        paths = [_drop_path_of(block) for block in self]
        for path in paths:
            if path.training and not (hasattr(path, "drop_prob") or type(path) is nn.Identity):
                raise InputError(f"drop_path is a {type(path).__name__}; use nn.Identity, or a module with a drop_prob")
        rates = [(getattr(path, "drop_prob", None) or 0.0) if path.training else 0.0 for path in paths]
        return [rate for rate in rates for _ in range(2)] if any(rates) else []

    def forward(
        self,
        tokens: Tensor,
        sequences: Sequences,
        norm: nn.Module,
        count: int = 1,
        first_only: bool = False,
        drop_path: Tensor | None = None,
    ) -> list[Tensor]:
        """`norm` of the outputs of the last `count` blocks, in the dtype of `tokens`, or of the norm if narrower.

        Each is [T, D], or with `first_only` [B, D] for the first row of each sequence. `drop_path` [images, 2 * depth]
        holds the factor of each branch. Without it, training draws them.
        """
        wide = torch.promote_types(tokens.dtype, torch.float32)
        narrow = self.bfloat16_stream and autocast_dtype(tokens) == torch.bfloat16
        stream = tokens.to(torch.bfloat16 if narrow else wide)
        if drop_path is not None:
            if drop_path.shape != (shape := (sequences.images, 2 * len(self))):
                raise InputError(f"drop_path has shape {list(drop_path.shape)}; it needs {list(shape)}, two per block")
        elif rates := self.drop_path_rates():
            drop_path = draw_drop_path(rates, sequences.images, stream.device)
        factors = None if drop_path is None else drop_path.to(wide).T.index_select(1, sequences.image_of_row(stream))
        done, normed, stream = self._run_plain(stream, sequences, norm, count, first_only, factors)
        if done == len(self):
            return [normed]
        carry, outputs = Carry(stream, normed=normed), []
        blocks: list[Any] = list(self)
        for index, block in enumerate(blocks[done:], done):
            is_read, trim = index >= len(self) - count, first_only and self.trim_last and index == len(self) - 1
            for_attention = for_mlp = None
            if factors is not None:
                own = factors[2 * index : 2 * index + 2]
                for_attention, for_mlp = sequences.first(own.T).T.contiguous() if trim else own
            next_norm = None if is_read else _next_norm(block, blocks[index + 1], for_mlp)
            stream, other = self._run(
                block, carry.stream, sequences=sequences, branch=carry.branch, normed=carry.normed,
                scales=(carry.scale, for_attention), first_only=trim, next_norm=next_norm,
            )  # fmt: skip
            carry = Carry(stream, other, for_mlp) if next_norm is None else Carry(stream, normed=other)
            if is_read:
                outputs.append(sequences.first(carry.finish(norm)) if first_only and not trim else carry.finish(norm))
        return outputs

    def _run_plain(
        self,
        stream: Tensor,
        sequences: Sequences,
        norm: nn.Module,
        count: int,
        first_only: bool,
        factors: Tensor | None,
    ) -> tuple[int, Any, Tensor]:
        """In eager code, the first blocks go to the kernels as one run, as far as they are plain and nobody reads their
        output. Gives their number, the norm that follows them if it has been taken, and the stream."""
        recompute = self.checkpointing and torch.is_grad_enabled()
        if torch.compiler.is_compiling() or recompute or not isinstance(sequences, Packed) or not len(self):
            return 0, None, stream
        blocks: list[Any] = list(self)[: max(1, len(self) + 1 - count)]
        closes = count == 1 and (self.trim_last or not first_only)
        if not (run := plain_run(blocks, norm if closes else None, sequences.axial is not None)):
            return 0, None, stream
        normed, _ = add_norm(blocks[0].norm1, None, stream, None)
        if not kernels.accepts(normed, stream, run, factors):
            return 0, normed, stream
        closing = run[-1].weights.next_norm.dtype if len(run) == len(self) else None
        factors = None if factors is None else factors[: 2 * len(run)]
        layout, trim = sequences.layout(stream.shape[0]), first_only and closing is not None
        return len(run), *kernels.run(normed, stream, run, layout, factors, closing, trim)

    def _run(self, block: nn.Module, stream: Tensor, **rest: Any) -> tuple[Tensor, Tensor]:
        recompute = self.checkpointing and torch.is_grad_enabled()
        if torch.compiler.is_compiling():
            return checkpoint(block, stream, use_reentrant=False, **rest) if recompute else block(stream, **rest)
        with _room_to_compile(block), _explaining_foreign_parts():
            if not recompute:
                return block(stream, **rest)
            # The backward pass may run outside the caller's `use_backend`, and must recompute on the same backend.
            return checkpoint(use_backend(current_backend())(block.__call__), stream, use_reentrant=False, **rest)


def _room_to_compile(block: Any) -> contextlib.AbstractContextManager[Any]:
    """Blocks compiled one by one share Dynamo's limit of variants, and the first and the last differ from the rest."""
    if "torch._dynamo" not in sys.modules or (is_plain(block, Block) and block._compiled_call_impl is None):
        return contextlib.nullcontext()
    return torch._dynamo.config.patch(recompile_limit=3 * torch._dynamo.config.recompile_limit)


@contextlib.contextmanager
def _explaining_foreign_parts() -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        if "unexpected keyword argument 'sequences'" not in str(error):
            raise
        raise InputError(
            "a block was replaced by one that cannot take packed tokens. Replace its parts instead, or run the blocks "
            "yourself: t = model.prepare_tokens(x), then t = block(t) for each"
        ) from error
