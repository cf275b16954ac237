import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import chvit
from chvit import analysis
from chvit.analysis import maps
from chvit.models.baselines.multivit import MultiViT
from chvit.models.baselines.vit import VisionTransformer
from chvit.models.channelvit import ChannelVisionTransformer

MASK = torch.tensor([[True, False, True], [True, True, True], [False, True, False], [False, True, True]])


def small(kind=ChannelVisionTransformer, num_classes=4, **keywords):
    model = kind(8, 4, 3, num_classes, embed_dim=16, depth=3, num_heads=2, qkv_bias=True, **keywords).double()
    for parameter in model.parameters():  # at the usual 0.02, attention is uniform and the blocks' order hardly counts
        torch.nn.init.normal_(parameter, std=0.5)
    return model.eval()


def by_full_matrices(model, image, keep, target, plain_gradient):
    """Chefer et al.'s formula as it is written, on a plain Transformer."""
    x, attentions = model.prepare_tokens(image[None], mask=keep[None])[0], []
    for block in model.blocks:
        q, k, v = block.attn.qkv(block.norm1(x)).view(len(x), 3, 2, 8).permute(1, 2, 0, 3)
        attentions.append((q @ k.mT / 8**0.5).softmax(-1))
        x = x + block.ls1(block.attn.proj((attentions[-1] @ v).transpose(0, 1).flatten(1)))
        x = x + block.ls2(block.mlp(block.norm2(x)))
    spread = (x[0].var(correction=0) + model.norm.eps).sqrt()
    normed = (x[0] - x[0].mean()) / (
        spread if plain_gradient else spread.detach()
    ) * model.norm.weight + model.norm.bias
    grads, rollout = torch.autograd.grad(model.head(normed)[target], attentions), torch.eye(len(x)).double()
    for attention, grad in zip(attentions, grads, strict=True):
        rollout = rollout + (attention * grad).clamp(min=0).mean(0) @ rollout
    return rollout[0, 1:], attentions[-1][:, 0, 1:]


@pytest.mark.parametrize("kind", [ChannelVisionTransformer, VisionTransformer])
@pytest.mark.parametrize("in_parts", [False, True])
@pytest.mark.parametrize("plain", [False, True])
def test_the_maps_equal_the_full_matrix_formula(monkeypatch, kind, in_parts, plain):
    if in_parts:
        monkeypatch.setattr(maps, "_SCORES_AT_ONCE", 100)
        monkeypatch.setattr(maps, "_TOKENS_PER_PASS", 20)
    model, x, targets = small(kind, layer_scale=1.0), torch.randn(4, 3, 9, 13).double(), [3, 0, 1, 2]
    relevance = analysis.relevance(model, x, targets, MASK, plain_gradient=plain)
    attention = analysis.cls_attention(model, x, MASK)
    shown = MASK if kind is ChannelVisionTransformer else torch.ones(4, 1, dtype=torch.bool)
    assert relevance.shape == (*shown.shape, 2, 3) and not relevance[~shown].any()
    for i, target in enumerate(targets):
        expected = by_full_matrices(model, x[i], MASK[i], target, plain)
        assert expected[0].max() > 1e-3
        torch.testing.assert_close(relevance[i, shown[i]].flatten(), expected[0], rtol=0, atol=1e-12)
        torch.testing.assert_close(attention[i][:, shown[i]].flatten(1), expected[1], rtol=0, atol=1e-12)


def test_named_channels_come_back_in_their_own_order():
    model, x = small(channel_names=["a", "b", "c"]), torch.randn(1, 3, 8, 8).double()
    by_name = analysis.relevance(model, x[:, [2, 0]], 1, channels=["c", "a"])
    torch.testing.assert_close(by_name, analysis.relevance(model, x, 1, MASK[:1])[:, [2, 0]])


def test_the_model_may_be_in_any_state_and_is_left_in_it():
    model, x = small(hcs="sample", drop_path_rate=0.5), torch.randn(4, 3, 8, 8).double()
    expected = analysis.relevance(model, x, model.head(model(x)).argmax(1))
    model.train().requires_grad_(False)
    with torch.inference_mode():
        torch.testing.assert_close(analysis.relevance(model, x.clone(), mask=torch.ones(4, 3, dtype=bool)), expected)
    assert model.training and not model.grad_checkpointing and not model.blocks[0].attn.qkv._forward_hooks
    assert all(parameter.grad is None for parameter in model.parameters())


def test_autocast_gives_float32_maps_near_the_exact_ones():
    model, x = small().float(), torch.randn(4, 3, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = analysis.relevance(model, x, 0)
    exact = analysis.relevance(model, x, 0)
    assert rounded.dtype == torch.float32 and (rounded - exact).norm() < 0.1 * exact.norm()


def test_no_tensor_is_as_large_as_one_attention_map(monkeypatch):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            results = result if isinstance(result, tuple | list) else [result]
            self.size = max([self.size, *(one.numel() for one in results if isinstance(one, torch.Tensor))])
            return result

    monkeypatch.setattr(maps, "_SCORES_AT_ONCE", 1 << 17)
    model, x, tokens = small().float(), torch.randn(1, 3, 64, 64), 1 + 3 * 16 * 16
    with Largest() as largest:
        analysis.relevance(model, x)
        analysis.cls_attention(model, x)
    assert 1 << 16 < largest.size < tokens**2 / 4


def test_the_table_averages_each_labels_highest_relevance():
    model, x, labels = small(), torch.randn(4, 3, 8, 8).double(), [0, 0, 2, 2]
    peaks = analysis.relevance(model, x, labels, MASK).amax((2, 3)).float()
    expected = torch.full((4, 3), torch.nan)
    expected[0] = torch.stack([peaks[:2, 0].mean(), peaks[1, 1], peaks[:2, 2].mean()])
    expected[2, 1:] = torch.stack([peaks[2:, 1].mean(), peaks[3, 2]])
    torch.testing.assert_close(analysis.relevance_by_label(model, x, labels, MASK), expected, equal_nan=True)


def test_correlations_are_pearsons_over_the_images_that_have_both_channels():
    x = 100 + torch.randn(4, 3, 8, 8) + torch.randn(4, 1, 8, 8)
    found = analysis.input_correlation(x.masked_fill(~MASK[..., None, None], torch.nan), MASK)
    for a, b in np.ndindex(3, 3):
        both = x[MASK[:, a] & MASK[:, b]]
        assert found[a, b].item() == pytest.approx(np.corrcoef(both[:, a].ravel(), both[:, b].ravel())[0, 1], abs=1e-6)
    x[:, 1] = 0.1
    assert analysis.input_correlation(x).isnan().sum() == 5
    model = small(layout="hcs")
    expected = np.corrcoef(model.patch_embed.channel_embed.weight.detach())
    np.testing.assert_allclose(analysis.embedding_correlation(model), expected, atol=1e-6)


def test_filters_are_shared_or_per_channel():
    tied, untied = small(), small(ChannelVisionTransformer, untied=True)
    assert torch.equal(analysis.patch_filters(tied), tied.patch_embed.proj.weight[:, 0].float())
    assert torch.equal(analysis.patch_filters(untied), untied.patch_embed.proj.weight[:, :, 0].float())
    assert analysis.patch_filters(small(VisionTransformer)).shape == (16, 3, 4, 4)
    assert analysis.relevance(untied, torch.randn(1, 3, 8, 8).double()).shape == (1, 3, 2, 2)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: analysis.relevance(small(), x, 4), "no class 4; give a number from 0 to 3"),
        (lambda x: analysis.relevance(small(), x, "cat"), "no class 'cat'"),
        (lambda x: analysis.relevance(small(), x, [0, 1, 2]), "3 classes for 2 images"),
        (lambda x: analysis.relevance(small(num_classes=0), x), "chvit probe"),
        (lambda x: analysis.relevance(small(), x[0]), r"x\[None\]"),
        (lambda x: analysis.cls_attention(small(), x, MASK), "mask is"),
        (lambda x: analysis.cls_attention(small(), x, torch.zeros(2, 3, dtype=bool)), "at least one"),
        (lambda x: analysis.cls_attention(small(MultiViT), x), "only a ChannelViT or a ViT"),
        (lambda x: analysis.embedding_correlation(small(VisionTransformer)), "no channel embeddings"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(chvit.InputError, match=message):
        call(torch.randn(2, 3, 8, 8).double())
