"""A foreign block's arithmetic on chvit's ops. Its parts are looked up in each call, since users may change them.

A kernel stands in for a part whose kind is known and that nobody watches. Every other part is called as it was.
"""

from collections.abc import Sequence, Set
from typing import Any

import torch
from torch import Tensor, nn

from chvit.accelerating import families
from chvit.accelerating.families import Family, name_of
from chvit.models.layers.fusing import Layer, folded, fusable, idle, is_watched, weight_and_bias
from chvit.models.layers.sequences import Packed
from chvit.models.parts import find
from chvit_kernels import blocks as kernels
from chvit_kernels import linear, linear_add_layer_norm, mlp
from chvit_kernels.chain.layout import with_bias


def _known(part: Any, kinds: Set[str]) -> bool:
    return name_of(type(part)) in kinds and not is_watched(part)


class Parts:
    """One call's view of a block. `proj`, `fc1` and `fc2` are what kernels may read of these layers, or None.

    The layers that close a branch have its LayerScale folded in.
    """

    def __init__(self, block: nn.Module, family: Family) -> None:
        self.block, self.family = block, family
        self.attends = self._attends()
        self.proj = self._closing(family.proj, family.after_attention, family.scale1, family.drop_path1)
        self.proj = self.proj if self.attends and self.is_norm(family.norm2) else None
        self.fc1: Layer | None = None
        self.fc2: Layer | None = None
        act, fc1 = self[family.activation], self[family.fc1]
        is_gelu = _known(act, families.GELUS) and getattr(act, "approximate", "none") == "none"
        plain = bool(family.mlp) and _known(self[family.mlp[0]], families.MLPS) and self.are_idle(family.within_mlp)
        if plain and is_gelu and fusable(fc1, nn.Linear):
            self.fc2 = self._closing(family.fc2, family.after_mlp, family.scale2, "")
            self.fc1 = None if self.fc2 is None else weight_and_bias(fc1)

    def __getitem__(self, path: str) -> Any:
        return find(self.block, path)

    def are_idle(self, paths: Sequence[str]) -> bool:
        return all([part is None or idle(part) for part in map(self.__getitem__, paths)])

    def _attends(self) -> bool:
        attention, dropout = self[self.family.attention], self[self.family.attention_dropout]
        # transformers leaves a hook here once it has been asked for hidden states. It acts only if asked for maps.
        return (
            name_of(type(attention)) in families.ATTENTIONS
            and not is_watched(attention, "output_capturing_hook")
            and bool(self.family.qkv)
            and self.are_idle(self.family.within_attention)
            and (idle(dropout) if isinstance(dropout, nn.Module) else not (dropout and attention.training))
        )

    def is_norm(self, path: str) -> bool:
        return _known(norm := self[path], families.NORMS) and fusable(norm, type(norm))

    def _closing(self, path: str, after: Sequence[str], scale: str, drop_path: str) -> Layer | None:
        """The last layer of a branch."""
        layer, gamma = self[path], self[scale]
        if not (fusable(layer, nn.Linear) and self.are_idle(after) and self.drops_whole_images(drop_path)):
            return None
        if isinstance(gamma, nn.Module):
            if not (idle(gamma) or _known(gamma, families.SCALES)):
                return None
            gamma = None if idle(gamma) else gamma.gamma if hasattr(gamma, "gamma") else gamma.lambda1
        return folded(layer, gamma)

    def drops_whole_images(self, path: str) -> bool:
        return (part := self[path]) is None or idle(part) or _known(part, families.DROP_PATHS)

    def factors(self, path: str, x: Tensor) -> Tensor | None:
        """Drop-path's factor for each token of x [B, L, D], from the block's own draw: [B, L], or None for all ones."""
        if (part := self[path]) is None or not (part.training and getattr(part, "drop_prob", 0)):
            return None
        return part(x.new_ones(x.shape[0], 1)).expand(x.shape[:2])

    def then(self, x: Tensor, *paths: str) -> Tensor:
        """Through these parts as they are. One that is a parameter scales."""
        for part in map(self.__getitem__, paths):
            x = x if part is None else x * part if isinstance(part, Tensor) else part(x)
        return x


def _attend(parts: Parts, normed: Tensor, factors: Tensor | None) -> Tensor:
    """[B, L, D] -> the heads' outputs side by side, before the projection."""
    family, (images, length, _) = parts.family, normed.shape
    layers = [parts[path] for path in family.qkv]
    if all([fusable(layer, nn.Linear) for layer in layers]):
        qkv = linear(normed, *_joined(layers))
    else:
        qkv = layers[0](normed) if len(layers) == 1 else torch.cat([layer(normed) for layer in layers], 2)
    qkv = qkv.unflatten(2, (3, parts[family.heads], -1))
    if not parts.are_idle(family.qk_norms):
        (q, k, v), (q_norm, k_norm) = qkv.permute(2, 0, 3, 1, 4), map(parts.__getitem__, family.qk_norms)
        qkv = torch.stack([x.to(v.dtype).transpose(1, 2) for x in (q_norm(q), k_norm(k), v)], 2)
    sequences, needed = Packed.equal(images, length, normed.device), None if factors is None else factors.flatten()
    return sequences.attend(qkv.flatten(0, 1), _scale(parts, qkv.shape[4]), 0.0, needed).view(images, length, -1)


def _scale(parts: Parts, head_size: int) -> float:
    return getattr(parts[parts.family.attention], "scaling", head_size**-0.5)


def _joined(layers: Sequence[Any]) -> Layer:
    if len(layers) == 1:
        return weight_and_bias(layers[0])
    weights, biases = zip(*[with_bias(*weight_and_bias(layer)) for layer in layers], strict=True)
    return torch.cat(weights), torch.cat(biases)


def run_block(parts: Parts, x: Tensor, rope: Any = None) -> Tensor:
    """[B, L, D] -> [B, L, D]"""
    family, norm = parts.family, parts[parts.family.norm2]
    normed = parts[family.norm1](x)
    if parts.proj is not None and rope is None:
        factors = parts.factors(family.drop_path1, x)
        layer = _attend(parts, normed, factors), *parts.proj
        normed, x = linear_add_layer_norm(*layer, x, norm.weight, norm.bias, eps=norm.eps, scale=factors)
    else:
        if parts.attends and rope is None:
            branch = parts[family.proj](_attend(parts, normed, None))
        else:
            branch = parts[family.attention](normed, **({} if rope is None else {"rope": rope}))
        branch = branch if isinstance(branch, Tensor) else branch[0]
        x = x + parts.then(branch, *family.after_attention, family.scale1, family.drop_path1)
        normed = norm(x)
    if parts.fc1 is not None and parts.fc2 is not None:
        return x + parts.then(mlp(normed, *parts.fc1, *parts.fc2), family.drop_path2)
    return x + parts.then(normed, *family.mlp, *family.after_mlp, family.scale2, family.drop_path2)


def run_stack(blocks: Sequence[Parts], x: Tensor) -> Tensor | None:
    """All `blocks` as one run of the kernels, or None if they are not all plain.

    Each residual add is fused with the next norm. The last has none, so it takes its block's own and drops the result.
    """
    run, last = [], blocks[-1]
    next_norms = [*((parts, parts.family.norm1) for parts in blocks[1:]), (last, last.family.norm2)]
    for parts, (following, path) in zip(blocks, next_norms, strict=True):
        family, layers = parts.family, [parts[path] for path in parts.family.qkv]
        plain = parts.are_idle(family.qk_norms) and all([fusable(layer, nn.Linear) for layer in layers])
        plain = plain and following.is_norm(path) and parts.drops_whole_images(family.drop_path2)
        if not plain or parts.proj is None or parts.fc1 is None or parts.fc2 is None:
            return None
        own, next_norm, heads = parts[family.norm2], following[path], parts[family.heads]
        norms = weight_and_bias(own), weight_and_bias(next_norm)
        weights = kernels.Weights.of(_joined(layers), parts.proj, parts.fc1, parts.fc2, *norms)
        run.append(kernels.Block(weights, heads, _scale(parts, x.shape[2] // heads), own.eps, next_norm.eps))
    stream = x.flatten(0, 1)
    if not kernels.accepts(stream, stream, run, None):
        return None
    normed = blocks[0][blocks[0].family.norm1](x).flatten(0, 1)
    drawn = [parts.factors(path, x) for parts in blocks for path in (parts.family.drop_path1, parts.family.drop_path2)]
    factors = None
    if any([each is not None for each in drawn]):
        ones = x.new_ones(()).expand(x.shape[:2])
        factors = torch.stack([ones if each is None else each for each in drawn]).flatten(1)
    layout = Packed.equal(x.shape[0], x.shape[1], x.device).layout(stream.shape[0])
    return kernels.run(normed, stream, run, layout, factors)[1].view(x.shape)
