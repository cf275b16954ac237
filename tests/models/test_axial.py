"""A ChannelViT with axial attention is the full model under the mask."""

import copy

import pytest
import torch

import chvit
from chvit.analysis import maps
from chvit.trained.model import TrainedModel
from chvit_kernels import use_backend
from tests.kernels.axial_attention.formula import mask
from tests.models.common import gradients
from tests.models.test_optimisations import saved_bytes
from tests.models.test_patch_tokens import MASK, OPTIONS, X, build, by_hand, in_order
from tests.proof import DEVICE

close = torch.testing.assert_close


def under_the_mask(model, patches, seen=None):
    """A copy with full attention, whose maps are cut down to the pattern and scaled to a sum of 1 again."""
    full = copy.deepcopy(model)
    full.attention = "full"

    def hide(_, __, weights):
        weights = weights * mask((weights.shape[-1] - full.num_extra_tokens) // patches, patches, full.num_extra_tokens)
        weights = weights / weights.sum(-1, keepdim=True)
        if seen is not None:
            seen.append(weights)
        return weights

    for block in full.blocks:
        block.attn.attn_drop.register_forward_hook(hide)
    return full


def everything(model, found):
    rows = torch.cat([found.features, *in_order(found, MASK.flatten().nonzero()[:, 0].tolist())])
    return rows, gradients(model, rows)


@pytest.mark.parametrize("keywords", [{}, OPTIONS], ids=["plain", "options"])
@pytest.mark.parametrize("chosen", [False, True], ids=["whole", "chosen patches"])
def test_ragged_and_padded_batches(keywords, chosen):
    model = build(attention="axial", **keywords)
    patches = torch.rand(3, 1, 6).argsort(2)[:, :, :4].expand(3, 4, 4) if chosen else None
    full, plan = under_the_mask(model, 4 if chosen else 6), model.plan(X, mask=MASK, static=True, patches=patches)
    expected = full.forward_tokens(X, mask=MASK, patches=patches)
    close(everything(model, model.forward_tokens(X, plan=plan)), everything(full, expected))
    close(model(X, mask=MASK, patches=patches), expected.features)


@pytest.mark.kernel
@pytest.mark.parametrize("attention", ["axial", "isolated"])
def test_the_kernels_train_it(attention):
    model = build(attention=attention, memory_tokens=1).float().to(DEVICE)
    results = []
    for backend in "triton", "reference":
        with use_backend(backend):
            features = model(X[1:].float().to(DEVICE), mask=MASK[1:])
        results.append((features, gradients(model, features)))
    close(*results, atol=1e-4, rtol=1e-4)


def test_images_of_other_sizes_in_one_pass():
    model, images = build(attention="axial"), [X[0, :, :, :8], X[1, :2], X[2, :3, :4]]
    ids = [torch.arange(len(image)) for image in images]
    expected = [by_hand(under_the_mask(model, n), x, own)[0] for x, own, n in zip(images, ids, [4, 6, 3], strict=True)]
    close(model(images, channels=ids), torch.stack(expected))


def test_it_differs_from_full_attention_except_on_one_channel():
    model = build(attention="axial")
    axial, model.attention = (model(X), model(X[:, :1], channels=[2])), "full"
    close(axial[1], model(X[:, :1], channels=[2]))
    assert (axial[0] - model(X)).abs().max() > 1e-3
    assert model.config["attention"] == "full" and build(attention="axial").config["attention"] == "axial"


def test_it_is_saved_and_load_switches_it(tmp_path):
    model = build()
    run = TrainedModel(model, list("abcd"), {"mean": [0.0] * 4, "std": [1.0] * 4}, {"img_size": 8, "fit": "resize"})
    model.save(tmp_path / "full")
    run.save(tmp_path / "run")
    torch.save(model.state_dict(), tmp_path / "m.pth")
    expected = under_the_mask(model, 6)(X)
    chvit.load(tmp_path / "full", attention="axial").save(tmp_path / "axial")
    close(chvit.load(tmp_path / "axial")(X), expected)
    close(chvit.load(tmp_path / "run", attention="axial")(X), expected)
    close(chvit.load(tmp_path / "m.pth", attention="axial", num_heads=2)(X), expected)
    close(chvit.load(tmp_path / "axial", attention="full")(X), model(X))
    assert chvit.with_channels(chvit.load(tmp_path / "axial"), ["x"]).attention == "axial"


def test_maps_hooks_and_relevance_follow_the_pattern():
    model, seen, hooked = build(attention="axial", num_classes=2, memory_tokens=1), [], []
    full = under_the_mask(model, 6, seen)
    features = full(X[:1])
    row = torch.eye(26, dtype=torch.float64)[0]
    for weights, grad in list(zip(seen, torch.autograd.grad(full.head(features)[0, 1], seen), strict=True))[::-1]:
        row = row + row @ (weights * grad).clamp(min=0).mean(1)[0]
    close(maps.relevance(model, X[:1], 1, plain_gradient=True).flatten(), row[2:])
    close(model.get_last_selfattention(X[:1]), seen[1])
    close(model.get_last_selfattention(X, mask=MASK), full.get_last_selfattention(X, mask=MASK))
    model.blocks[0].attn.register_forward_hook(lambda _, __, output: hooked.append(output[1]))
    close((model(X[:1]), hooked[0]), (features, seen[0]))


def test_saved_activations_are_linear_in_the_channels():
    model = chvit.channelvit_tiny(8, 40, img_size=32, embed_dim=32, num_heads=2, depth=2, attention="axial")
    assert saved_bytes(model, torch.randn(1, 40, 32, 32)) <= 10 * saved_bytes(model, torch.randn(1, 4, 32, 32))


def replaced_attention(model):
    model.blocks[0].attn = torch.nn.Linear(16, 16).double()
    model(X)


@pytest.mark.filterwarnings("ignore:.*attn_drop_rate")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m(X, patches=torch.arange(4).expand(3, 4)[..., None]), "the same patches in the same order"),
        (lambda m: m.blocks[0](m.prepare_tokens(X)), "without their planes"),
        (lambda m: m.blocks[0].attn(m.prepare_tokens(X)), "without their planes"),
        (replaced_attention, "would attend to every token"),
        (lambda _: build(attention="axial", attn_drop_rate=0.1), "no attention dropout"),
        (lambda _: build(attention="linear"), "it needs 'full', 'axial' or 'isolated'"),
    ],
)
def test_what_it_cannot_do_is_an_error(call, message):
    with pytest.raises(chvit.InputError, match=message):
        call(build(attention="axial"))
