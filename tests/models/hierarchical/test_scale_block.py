import pytest
import torch
from torch import nn

from chvit.errors import InputError
from chvit.models.hierarchical.scale_block import Patches, ScaleBlock


def pytorchs_layer(block):
    layer = nn.TransformerEncoderLayer(32, 2, 128, 0.0, "gelu", 1e-6, batch_first=True, norm_first=True)
    names = {"attn.qkv.": "self_attn.in_proj_", "attn.proj.": "self_attn.out_proj.", "mlp.fc": "linear"}
    state = block.state_dict()
    for ours, theirs in names.items():
        state = {key.replace(ours, theirs): value for key, value in state.items()}
    layer.load_state_dict(state)
    return layer


def test_it_is_a_transformer_layer_on_each_patch():
    block, tokens = ScaleBlock(32, 2), torch.randn(2, 3, 4, 22, 32)
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=0.3)
    expected = pytorchs_layer(block)(tokens.flatten(0, 2)).view(tokens.shape)
    torch.testing.assert_close(block(tokens), expected)
    torch.testing.assert_close(block(tokens, first_only=True), expected[..., 0, :])


@pytest.mark.parametrize("first_only", [False, True])
def test_drop_path_is_drawn_per_image(first_only):
    tokens = torch.randn(64, 3, 6, 32)
    out = ScaleBlock(32, 2, drop_path=0.5)(tokens, first_only)
    skipped = (out == (tokens[:, :, 0] if first_only else tokens)).all(-1).flatten(1)
    assert torch.equal(skipped.all(1), skipped.any(1)) and 0 < skipped.all(1).sum() < 64


def test_attention_dropout_is_unbiased():
    qkv = torch.randn(6, 3, 2, 4)
    dropped = Patches(4000, 1, 6).attend(qkv.repeat(4000, 1, 1, 1), 0.5, 0.3).view(4000, 6, 2, 4)
    assert dropped.std(0).min() > 0.01
    torch.testing.assert_close(dropped.mean(0), Patches(1, 1, 6).attend(qkv, 0.5, 0.0), atol=0.08, rtol=0)


def test_tokens_of_another_width():
    with pytest.raises(InputError, match=r"\[B, \.\.\., S, 32\]"):
        ScaleBlock(32, 2)(torch.zeros(2, 3, 6, 16))
