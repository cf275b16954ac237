"""The oracle: full attention under the mask, one sequence at a time, in the dtype of its input."""

import torch


def mask(planes, patches, extra):
    """bool [L, L], from the pattern's own words and with no arithmetic on places."""
    same_plane = torch.kron(torch.eye(planes), torch.ones(patches, patches))
    same_patch = torch.kron(torch.ones(planes, planes), torch.eye(patches))
    return torch.nn.functional.pad(same_plane + same_patch, (extra, 0, extra, 0), value=1) > 0


def axial_attention(qkv, grids, extra, scale=None):
    """`grids` has (planes, patches) for each sequence, or None for an empty one."""
    outputs, start = [], 0
    for grid in filter(None, grids):
        sees = mask(*grid, extra).to(qkv.device)
        q, k, v = qkv[start : start + len(sees)].unbind(1)
        scores = torch.einsum("qhd,khd->hqk", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(~sees, -torch.inf).softmax(-1), v))
        start += len(sees)
    padding = qkv[start:, 0]
    return torch.cat([*outputs, padding.masked_fill(padding.new_ones((), dtype=torch.bool), 0)])
