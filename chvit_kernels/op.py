"""Declaring an op to PyTorch."""

import functools

import torch

# Before 2.14, Inductor spells out the inputs of an op that it meets for the first time, and their inputs in turn, for a
# line of its log. Behind a chain of ops that share inputs, that takes several times as long with each block.
_SPELLS_OUT_INPUTS = torch.__version__ < "2.14"


@functools.cache
def introduce_to_inductor() -> None:
    """Register with Inductor what it would register by itself for each of our ops."""
    if _SPELLS_OUT_INPUTS:
        from torch._inductor import lowering

        for name in list(torch.ops.chvit):
            op = getattr(torch.ops.chvit, name).default
            tag = torch._library.utils.get_layout_constraint_tag(op)
            lowering.make_fallback(op, layout_constraint=lowering.tag_to_layout_constraint(tag))
