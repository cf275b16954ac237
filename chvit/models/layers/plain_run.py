"""The blocks that nobody has hooked, adapted or replaced, as a run for `chvit_kernels.blocks`.

This looks at every part of every block in each call, so it reads the modules' own tables: an attribute of a module
costs ten times as much.
"""

from collections.abc import Sequence
from typing import Any

from torch import nn

from chvit.models.layers.attention import Attention
from chvit.models.layers.block import Block, Mlp, with_scale
from chvit.models.layers.fusing import idle, is_plain, weight_and_bias
from chvit_kernels import blocks as kernels


def plain_run(blocks: Sequence[Any], closing_norm: nn.Module | None, axial: bool) -> list[kernels.Block]:
    """The plain ones among the first `blocks`. Each ends in the next one's first norm, and the last in `closing_norm`;
    without that, the last is left out. `axial` says whether the tokens come with their planes."""
    if not _is_called_as_it_is(blocks[0]):
        return []
    norms = [block._modules["norm1"] if _is_called_as_it_is(block) else None for block in blocks[1:]]
    run = []
    for block, next_norm in zip(blocks, [*norms, closing_norm], strict=True):
        if next_norm is None or (found := _for_kernels(block._modules, next_norm, axial)) is None:
            break
        run.append(found)
    return run


def _is_called_as_it_is(block: Any) -> bool:
    return is_plain(block, Block) and block._compiled_call_impl is None


def _for_kernels(parts: dict[str, Any], next_norm: Any, axial: bool) -> kernels.Block | None:
    attn, mlp, norm = parts["attn"], parts["mlp"], parts["norm2"]
    if not (is_plain(attn, Attention) and is_plain(mlp, Mlp)) or (attn.axial and not axial):
        return None
    inner: dict[str, Any] = attn._modules | mlp._modules
    act, layers = inner["act"], (inner["qkv"], inner["proj"], inner["fc1"], inner["fc2"])
    if not (
        idle(inner["attn_drop"], inner["proj_drop"], inner["drop"])
        and is_plain(act, nn.GELU)
        and act.approximate == "none"
        and all([is_plain(layer, nn.Linear) for layer in layers])
        and is_plain(norm, nn.LayerNorm)
        and is_plain(next_norm, nn.LayerNorm)
    ):
        return None
    qkv, proj, fc1, fc2, *norms = map(weight_and_bias, (*layers, norm, next_norm))
    if not idle(parts["ls1"], parts["ls2"]):
        proj, fc2 = with_scale(inner["proj"], parts["ls1"]), with_scale(inner["fc2"], parts["ls2"])
    if proj is None or fc2 is None or norms[0][0] is None or norms[1][0] is None:
        return None
    weights = kernels.Weights.of(qkv, proj, fc1, fc2, *norms)
    return kernels.Block(weights, attn.num_heads, attn.scale, norm.eps, next_norm.eps)
