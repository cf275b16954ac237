"""The pre-norm Transformer that every model shares, over flat tokens [T, D].

Each residual add is fused into the norm that follows it, and both into the layer before them. So a block hands on two
tensors: the residual stream, and either its last branch, which is still to be added, or the next block's norm of the
stream. Parameter names are those of the official ChannelViT.
"""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeGuard, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from chvit.errors import InputError
from chvit.models.layers.sequences import Packed, Sequences
from chvit_kernels import add_layer_norm, use_backend
from chvit_kernels.backends import current_backend
from chvit_kernels.linear import linear, linear_add_layer_norm
from chvit_kernels.mlp import mlp, mlp_add_layer_norm
from chvit_kernels.runtime import autocast_dtype

NormLayer = Callable[[int], nn.Module]
Scales = tuple[Tensor | None, Tensor | None]
Module = TypeVar("Module", bound=nn.Module)


def init_linear(module: nn.Module) -> None:
    """For `Module.apply`: weights from a truncated normal, biases from zero."""
    if isinstance(module, nn.Linear):
        nn.init.trunc_normal_(module.weight, std=0.02)
        if module.bias is not None:
            nn.init.zeros_(module.bias)


def add_norm(norm: nn.Module, branch: Tensor | None, stream: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """`norm(stream + scale * branch)` in the dtype of the norm's weights or of autocast, and that sum."""
    if branch is not None and _fusable(norm, nn.LayerNorm):
        return add_layer_norm(branch, stream, norm.weight, norm.bias, eps=norm.eps, scale=scale)
    if branch is not None:
        stream = stream + (branch if scale is None else (branch * scale[:, None]).to(stream.dtype))
    return norm(stream.to(next(norm.parameters(), stream).dtype)), stream


def is_plain(module: nn.Module, kind: type[Module]) -> TypeGuard[Module]:
    """Whether a kernel may stand in for `module`. One with a hook, an adapter or its own `forward` gets called."""
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return type(module) is kind and not hooked and "forward" not in module.__dict__


def _fusable(layer: nn.Module, kind: type[Module], needs_bias: bool = True) -> TypeGuard[Module]:
    """Whether a kernel may read the parameters of a Linear or LayerNorm. Quantised ones are tensor subclasses."""
    return (
        is_plain(layer, kind)
        and type(layer.weight) in (nn.Parameter, Tensor)
        and (layer.bias is not None or not needs_bias)
    )


def _idle(*modules: nn.Module) -> bool:
    """Whether all of `modules` would return their input, with nobody looking."""
    return all(
        is_plain(each, nn.Identity) or (is_plain(each, nn.Dropout) and not (each.training and each.p))
        for each in modules
    )


def _apply(layer: nn.Module, x: Tensor) -> Tensor:
    return linear(x, layer.weight, layer.bias) if _fusable(layer, nn.Linear, needs_bias=False) else layer(x)


class Attention(nn.Module):
    def __init__(
        self, dim: int, num_heads: int, qkv_bias: bool, qk_scale: float | None, attn_drop: float, proj_drop: float
    ) -> None:
        super().__init__()
        if num_heads < 1 or dim % num_heads:
            raise InputError(f"embed_dim is {dim} and num_heads {num_heads}; num_heads needs to divide embed_dim")
        self.num_heads, self.head_dim = num_heads, dim // num_heads
        self.scale = qk_scale or self.head_dim**-0.5
        self.qkv = nn.Linear(dim, 3 * dim, bias=qkv_bias)
        self.attn_drop = nn.Dropout(attn_drop)
        self.proj = nn.Linear(dim, dim)
        self.proj_drop = nn.Dropout(proj_drop)

    def forward(self, x: Tensor, sequences: Sequences | None = None, first_only: bool = False) -> Any:
        """`packed`, as the model calls it; or the official call, [B, L, D] -> its output and its attention maps."""
        if sequences is not None:
            return self.packed(x, sequences, first_only)
        out, maps = self._with_maps(self.qkv(x))
        return self.proj_drop(self.proj(out)), maps

    def packed(self, x: Tensor, sequences: Sequences, first_only: bool) -> Tensor:
        """[T, D] -> [T, D], or [B, D] for the first row of each sequence."""
        return self.proj_drop(_apply(self.proj, self.attend(x, sequences, first_only)))

    def attend(self, x: Tensor, sequences: Sequences, first_only: bool) -> Tensor:
        """As `packed`, before the projection."""
        heads, dim = (self.num_heads, x.shape[1] // self.num_heads), x.shape[1]
        dropout = getattr(self.attn_drop, "p", 0.0) if self.attn_drop.training else 0.0
        if first_only and dropout == 0 and _fusable(self.qkv, nn.Linear, needs_bias=False):
            q_weight, kv_weight = self.qkv.weight.split([dim, 2 * dim])
            q_bias, kv_bias = (None, None) if self.qkv.bias is None else self.qkv.bias.split([dim, 2 * dim])
            q = linear(sequences.first(x), q_weight, q_bias).unflatten(1, heads)
            out = sequences.attend_first(q, linear(x, kv_weight, kv_bias).unflatten(1, (2, *heads)), self.scale)
            return out.flatten(1)
        out = sequences.attend(_apply(self.qkv, x).unflatten(1, (3, *heads)), self.scale, dropout).flatten(1)
        return sequences.first(out) if first_only else out

    def _with_maps(self, qkv: Tensor) -> tuple[Tensor, Tensor]:
        """[..., L, 3D] -> [..., L, D], and the maps [..., H, L, L]."""
        q, k, v = qkv.unflatten(-1, (3, self.num_heads, -1)).transpose(-4, -2).unbind(-3)
        maps = self.attn_drop((q @ k.mT * self.scale).softmax(-1))
        return (maps @ v).transpose(-3, -2).flatten(-2), maps


def call_attention(attn: Any, x: Tensor, sequences: Sequences, first_only: bool) -> Tensor:
    """`attn` on packed rows [T, D]; or in the official way, on dense batches, where a user's code expects that.

    That is so for a hook on it or on its `attn_drop`, for a `forward` of the user's own, and for a foreign module.
    """
    ours = next((part for part in attn.modules() if isinstance(part, Attention)), None)  # It may be wrapped.
    if ours is not None and type(ours).forward is Attention.forward and not ours._forward_hooks:
        unwatched = is_plain(ours.attn_drop, nn.Dropout) or is_plain(ours.attn_drop, nn.Identity)
        if unwatched and "forward" not in ours.__dict__:
            return attn(x, sequences=sequences, first_only=first_only)
    outputs = [attn(batch) for batch in sequences.batches(x)]
    rows = torch.cat([(out if isinstance(out, Tensor) else out[0]).flatten(0, 1) for out in outputs])
    rows = F.pad(rows, (0, 0, 0, x.shape[0] - rows.shape[0]))
    return sequences.first(rows) if first_only else rows


class Mlp(nn.Module):
    def __init__(self, dim: int, hidden: int, drop: float) -> None:
        super().__init__()
        self.fc1 = nn.Linear(dim, hidden)
        self.act = nn.GELU()
        self.fc2 = nn.Linear(hidden, dim)
        self.drop = nn.Dropout(drop)

    def forward(self, x: Tensor) -> Tensor:
        if parameters := self.for_kernel():
            return mlp(x, *parameters)
        return self.drop(_apply(self.fc2, self.drop(self.act(_apply(self.fc1, x)))))

    def for_kernel(self) -> tuple[Tensor, Tensor, Tensor, Tensor] | None:
        """The weights and biases, if the fused MLP may stand in for the layers."""
        erf_gelu = is_plain(self.act, nn.GELU) and self.act.approximate == "none"
        if erf_gelu and _fusable(self.fc1, nn.Linear) and _fusable(self.fc2, nn.Linear) and _idle(self.drop):
            return self.fc1.weight, self.fc1.bias, self.fc2.weight, self.fc2.bias
        return None


class LayerScale(nn.Module):
    def __init__(self, dim: int, value: float) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((dim,), float(value)))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gamma.to(x.dtype)


class DropPath(nn.Module):
    """Holds a block's rate of stochastic depth. Alone, it drops whole images of [B, ...], as the official one does."""

    def __init__(self, drop_prob: float) -> None:
        super().__init__()
        self.drop_prob = drop_prob

    def forward(self, x: Tensor) -> Tensor:
        return x * F.dropout(x.new_ones(x.shape[:1] + (1,) * (x.dim() - 1)), self.drop_prob, self.training)


def draw_drop_path(rates: list[float], images: int, device: torch.device) -> Tensor:
    """[images, R]: for each image and branch, 0 with the branch's rate, else 1 / (1 - rate)."""
    factors = torch.ones(len(rates), images, device=device, dtype=torch.float32)
    for row in range(0, len(rates), 2):
        if rate := rates[row]:  # A block's two branches share their rate.
            factors[row : row + 2] = (torch.rand(2, images, device=device, dtype=torch.float32) >= rate) / (1 - rate)
    return factors.T


class NextNorm(NamedTuple):
    """The first norm of the next block, and the drop-path factors per row of the branch that is added before it."""

    norm: nn.LayerNorm
    scale: Tensor | None


class Block(nn.Module):
    def __init__(
        self,
        dim: int,
        num_heads: int,
        mlp_ratio: float = 4.0,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        drop: float = 0.0,
        attn_drop: float = 0.0,
        drop_path: float = 0.0,
        norm_layer: NormLayer = partial(nn.LayerNorm, eps=1e-6),  # noqa: B008
        layer_scale: float | None = None,
    ) -> None:
        super().__init__()
        self.norm1 = norm_layer(dim)
        self.attn = Attention(dim, num_heads, qkv_bias, qk_scale, attn_drop, drop)
        self.ls1 = nn.Identity() if layer_scale is None else LayerScale(dim, layer_scale)
        self.drop_path: nn.Module = DropPath(drop_path)
        self.norm2 = norm_layer(dim)
        self.mlp = Mlp(dim, int(dim * mlp_ratio), drop)
        self.ls2 = nn.Identity() if layer_scale is None else LayerScale(dim, layer_scale)

    @property
    def drop_path_rate(self) -> float:
        return getattr(self.drop_path, "drop_prob", None) or 0.0

    @drop_path_rate.setter
    def drop_path_rate(self, rate: float) -> None:
        self.drop_path = DropPath(rate).train(self.training)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In a pickle of version 0.1.0, the rate is a plain number."""
        super().__setstate__(state)
        if "drop_path_rate" in state:
            self.drop_path_rate = vars(self).pop("drop_path_rate")

    def forward(
        self,
        x: Tensor,
        return_attention: bool = False,
        *,
        sequences: Sequences | None = None,
        branch: Tensor | None = None,
        scales: Scales = (None, None),
        first_only: bool = False,
        normed: Tensor | None = None,
        next_norm: NextNorm | None = None,
    ) -> Any:
        """`packed`, as the model calls it; or the official call, [B, L, D] -> [B, L, D] or its attention maps."""
        if sequences is not None:
            return self.packed(x, sequences, branch, scales, first_only, normed, next_norm)
        if return_attention:
            return self.attn(self.norm1(x))[1]
        return self.alone(x.flatten(0, 1), Packed.equal(x.shape[0], x.shape[1], x.device)).view(x.shape)

    def packed(
        self,
        stream: Tensor,
        sequences: Sequences,
        branch: Tensor | None,
        scales: Scales,
        first_only: bool,
        normed: Tensor | None = None,
        next_norm: NextNorm | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The stream [T, D] and the branch still to add -> the same two, one block on; [B, D] with `first_only`.

        `scales` holds the drop-path factors per row of the incoming branch and of this block's attention. With
        `next_norm`, the block adds its own branch, and gives the next block's `normed` in its place.
        """
        if normed is None:
            normed, stream = add_norm(self.norm1, branch, stream, scales[0])
        normed, stream = self._add_attention(
            normed, sequences.first(stream) if first_only else stream, sequences, scales[1], first_only
        )
        if next_norm is None:
            return stream, self.ls2(self._mix(normed, sequences))
        (norm, scale), parameters = next_norm, self.mlp.for_kernel()
        assert parameters is not None
        normed, stream = mlp_add_layer_norm(
            normed, *parameters, stream, norm.weight, norm.bias, eps=norm.eps, scale=scale
        )
        return stream, normed

    def _add_attention(
        self, normed: Tensor, stream: Tensor, sequences: Sequences, scale: Tensor | None, first_only: bool
    ) -> tuple[Tensor, Tensor]:
        """`norm2` of the stream with the attention branch added, and that stream."""
        attn, norm = self.attn, self.norm2
        plain = is_plain(attn, Attention) and _fusable(attn.proj, nn.Linear) and _idle(attn.proj_drop, self.ls1)
        plain = plain and is_plain(attn.attn_drop, nn.Dropout)
        if not (plain and _fusable(norm, nn.LayerNorm)):
            return add_norm(norm, self.ls1(call_attention(attn, normed, sequences, first_only)), stream, scale)
        layer = attn.attend(normed, sequences, first_only), attn.proj.weight, attn.proj.bias
        return linear_add_layer_norm(*layer, stream, norm.weight, norm.bias, eps=norm.eps, scale=scale)

    def _mix(self, rows: Tensor, sequences: Any) -> Tensor:
        return self.mlp(rows)

    def alone(self, rows: Tensor, sequences: Sequences, first_only: bool = False) -> Tensor:
        """The whole block outside an Encoder, drop-path included: [T, D] -> [T, D], or [B, D] with `first_only`."""
        for_attention = for_mlp = None
        if self.drop_path.training and self.drop_path_rate:
            factors = draw_drop_path([self.drop_path_rate] * 2, sequences.images, rows.device).to(rows.dtype)
            owners = sequences.image_of_row(rows)
            for_attention, for_mlp = factors.T.index_select(1, sequences.first(owners) if first_only else owners)
        rows, branch = self.packed(rows, sequences, None, (None, for_attention), first_only)
        return rows + (branch if for_mlp is None else branch * for_mlp[:, None])


def _may_fuse(block: Any, following: Any) -> bool:
    """Whether `block` may apply the first norm of `following`. Hooks rule it out, and so FSDP, which shards by them."""
    if not (is_plain(block, Block) and is_plain(following, Block) and _fusable(following.norm1, nn.LayerNorm)):
        return False
    return is_plain(block.mlp, Mlp) and block.mlp.for_kernel() is not None and _idle(block.ls2)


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
        paths = [getattr(block, "drop_path", self) for block in self]
        for path in paths:
            if path is not self and path.training and not (hasattr(path, "drop_prob") or type(path) is nn.Identity):
                raise InputError(f"drop_path is a {type(path).__name__}; use nn.Identity, or a module with a drop_prob")
        rates = [(getattr(path, "drop_prob", None) or 0.0) if path.training else 0.0 for path in paths]
        return [rate for rate in rates for _ in range(2)] if any(rates) else []

    def forward(
        self,
        tokens: Tensor,
        sequences: Sequences,
        norm: nn.Module,
        first_only: bool = False,
        drop_path: Tensor | None = None,
    ) -> Tensor:
        """`norm` of the last block's output: [T, D], or [B, D] for the first row of each sequence."""
        return self.last_outputs(tokens, sequences, norm, 1, first_only, drop_path)[0]

    def last_outputs(
        self,
        tokens: Tensor,
        sequences: Sequences,
        norm: nn.Module,
        count: int,
        first_only: bool = False,
        drop_path: Tensor | None = None,
    ) -> list[Tensor]:
        """`norm` of the outputs of the last `count` blocks, in the dtype of `tokens`, or of the norm if narrower.

        `drop_path` [images, 2 * depth] holds the factor of each branch. Without it, training draws them.
        """
        wide = torch.promote_types(tokens.dtype, torch.float32)
        narrow = self.bfloat16_stream and autocast_dtype(tokens) == torch.bfloat16
        stream = tokens.to(torch.bfloat16 if narrow else wide)
        if drop_path is None and (rates := self.drop_path_rates()):
            drop_path = draw_drop_path(rates, sequences.images, stream.device)
        if drop_path is not None and drop_path.shape != (shape := (sequences.images, 2 * len(self))):
            raise InputError(f"drop_path has shape {list(drop_path.shape)}; it needs {list(shape)}, two for each block")
        factors = None if drop_path is None else drop_path.to(wide).T[:, sequences.image_of_row(stream)]
        incoming: dict[str, Any] = {}
        for_branch, outputs = None, []
        blocks: list[Any] = list(self)
        for index, block in enumerate(blocks):
            trim = first_only and self.trim_last and index == len(self) - 1
            for_attention = for_mlp = None
            if factors is not None:
                own = factors[2 * index : 2 * index + 2]
                for_attention, for_mlp = sequences.first(own.T).T.contiguous() if trim else own
            incoming = {"sequences": sequences, "scales": (for_branch, for_attention), "first_only": trim} | incoming
            if index < len(self) - count and _may_fuse(block, blocks[index + 1]):
                stream, normed = self._run(
                    block, stream, next_norm=NextNorm(blocks[index + 1].norm1, for_mlp), **incoming
                )
                incoming, for_branch = {"normed": normed}, None
                continue
            stream, branch = self._run(block, stream, **incoming)
            incoming, for_branch = {"branch": branch}, for_mlp
            if index >= len(self) - count:
                parts = (branch, stream, for_branch)
                if first_only and not trim:
                    parts = tuple(None if part is None else sequences.first(part) for part in parts)  # type: ignore
                outputs.append(_finish(norm, *parts))
        return outputs

    def _run(self, block: nn.Module, stream: Tensor, **rest: Any) -> tuple[Tensor, Tensor]:
        recompute = self.checkpointing and torch.is_grad_enabled()
        if torch.compiler.is_compiling():
            return checkpoint(block, stream, use_reentrant=False, **rest) if recompute else block(stream, **rest)
        with _room_to_compile(), _explaining_foreign_parts():
            if not recompute:
                return block(stream, **rest)
            # The backward pass may run outside the caller's `use_backend`, and must recompute on the same backend.
            contexts = partial(_recompute_on, current_backend())
            return checkpoint(block, stream, use_reentrant=False, context_fn=contexts, **rest)


def _room_to_compile() -> contextlib.AbstractContextManager[Any]:
    """Blocks compiled one by one share Dynamo's limit of variants, and the first and the last differ from the rest."""
    if "torch._dynamo" not in sys.modules:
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


def _recompute_on(backend: str) -> tuple[Any, Any]:
    return contextlib.nullcontext(), use_backend(backend)


def _finish(norm: nn.Module, branch: Tensor, stream: Tensor, scale: Tensor | None) -> Tensor:
    """Under autocast the official model's last norm gives float32, so this one is not cast down."""
    with torch.autocast(stream.device.type, enabled=False):
        return add_norm(norm, branch.to(next(norm.parameters(), stream).dtype), stream, scale)[0]
