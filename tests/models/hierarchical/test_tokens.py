"""Where each token comes from."""

import itertools

import pytest
import torch

from chvit.errors import InputError
from chvit.models.hierarchical.scale_tokens import ScaleTokenizer
from tests.models.hierarchical.small import CHANNELS, Disjoint, feature_maps, small


def read_by(result, inputs):
    """For each input [B, C, h, w], the places [B, h, w] that `result` depends on."""
    gradients = torch.autograd.grad(result @ torch.randn_like(result), inputs, retain_graph=True)
    return [gradient.abs().sum(1) > 0 for gradient in gradients]


@pytest.mark.parametrize(("scales", "length"), [(2, 6), (3, 22), (4, 86)])
def test_each_token_is_one_cell_of_its_own_patch(scales, length):
    maps = [stage.requires_grad_() for stage in feature_maps()]
    tokens = ScaleTokenizer(CHANNELS, 16, scales).eval()(maps)
    assert tokens.shape == (2, 6, length, 16)
    cells = [(3 - i, y, x) for i in range(scales) for y in range(2**i) for x in range(2**i)]
    for (row, column), (slot, (stage, y, x)) in itertools.product([(0, 1), (1, 2)], enumerate(cells, 1)):
        side = 8 >> stage
        found = [places.nonzero().tolist() for places in read_by(tokens[1, 3 * row + column, slot], maps)]
        assert found == [[[1, side * row + y, side * column + x]] if i == stage else [] for i in range(4)]


@pytest.mark.parametrize("scales", [2, 3, 4])
def test_no_patch_sees_another_before_patch_attention(scales):
    model = small(backbone=Disjoint(), backbone_options=None, scales=scales).eval()
    x = torch.randn(2, 2, 64, 96, requires_grad=True)
    scale_tokens = model.attend_scales(model.backbone(x))
    for row, column in itertools.product(range(2), range(3)):
        own = torch.zeros(2, 64, 96, dtype=torch.bool)
        own[1, 32 * row : 32 * row + 32, 32 * column : 32 * column + 32] = True
        assert torch.equal(read_by(scale_tokens[1, 3 * row + column], [x])[0], own)
    (seen,) = read_by(model(x)[1], [x])
    assert seen[1].all() and not seen[0].any()


def test_the_scale_token_reads_its_patch_in_every_stage():
    maps = [stage.requires_grad_() for stage in feature_maps()]
    tokens = ScaleTokenizer(CHANNELS, 16, scales=2).eval()(maps)
    for places, side in zip(read_by(tokens[0, 4, 0], maps), (8, 4, 2, 1), strict=True):
        assert places.sum() == places[0, side:, side : 2 * side].sum() > 0


def test_tokens_return_to_their_cells():
    tokenizer, maps = ScaleTokenizer(CHANNELS, 16, scales=3), feature_maps()
    returned = tokenizer.to_maps(tokenizer(maps) - tokenizer.slot_embed, (2, 3))
    assert list(returned) == [3, 2, 1]
    for (stage, got), project in zip(returned.items(), tokenizer.projections, strict=True):
        torch.testing.assert_close(got, project(maps[stage].movedim(1, -1)).movedim(-1, 1))


def test_maps_that_do_not_nest():
    maps = feature_maps()
    for wrong in maps[1:], maps[::-1], [maps[0][..., 1:], *maps[1:]]:
        with pytest.raises(InputError, match=r"need to be \[B, 4, 8h, 8w\]"):
            ScaleTokenizer(CHANNELS, 16)(wrong)
