"""Patch tokens by plane, chosen patches, memory tokens and the gated pool, against the blocks called one by one."""

import pytest
import torch

import chvit
from chvit.analysis import maps
from chvit.models.layers.calls import Selection
from chvit_kernels import use_backend
from tests.models.common import gradients

close = torch.testing.assert_close
X = torch.randn(3, 4, 8, 12, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
MASK = torch.tensor([[0, 1, 0, 0], [1, 1, 0, 1], [1, 0, 1, 0]]).bool()
OPTIONS = {"memory_tokens": 2, "gated_pool": True}
options = pytest.mark.parametrize("keywords", [{}, OPTIONS], ids=["plain", "options"])


def build(factory=chvit.channelvit_tiny, **keywords):
    model = factory(4, 4, img_size=8, embed_dim=16, depth=2, num_heads=2, **keywords).double().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return model


def by_hand(model, image, ids, patches=None):
    """The features and the patch tokens [m, V, D] of one image [m, H, W], through the official calls."""
    extra = model.num_extra_tokens
    if model.reads == "tokens":
        tokens = model.patch_embed(image[None], {"channels": ids})
        positions = model.interpolate_pos_encoding(tokens, *image.shape[1:], len(ids))
    else:
        tokens = model.patch_embed(image[None])
        positions = model.interpolate_pos_encoding(tokens, *image.shape[1:])
    tokens = torch.cat([model.cls_token, *([model.memory] if extra > 1 else []), tokens], 1) + positions
    if patches is not None:
        tokens = tokens[:, [*range(extra), *(extra + patches + 6 * torch.arange(len(ids))[:, None]).flatten()]]
    for block in model.blocks:
        tokens = block(tokens)
    tokens = model.norm(tokens)[0]
    features = tokens[0]
    if model.gated_pool:
        k, v = model.pool.kv(tokens[extra:]).view(-1, 2, 2, 8).unbind(1)
        weights = (torch.einsum("hd,lhd->lh", model.pool.query.view(2, 8), k) / 8**0.5).softmax(0)
        features = features * model.pool.proj(torch.einsum("lh,lhd->hd", weights, v).flatten()).sigmoid()
    return features, tokens[extra:].unflatten(0, (len(ids), -1))


def expected_of(model, patches=None):
    """The features [B, D], and the tokens of the planes of MASK in its order."""
    own = [None] * 3 if patches is None else [numbers[kept] for numbers, kept in zip(patches, MASK, strict=True)]
    each = [by_hand(model, X[i, kept], kept.nonzero()[:, 0], own[i]) for i, kept in enumerate(MASK)]
    return torch.stack([features for features, _ in each]), torch.cat([tokens for _, tokens in each])


def in_order(found, planes):
    """The tokens of the real planes by their numbers, after holding the indices to MASK."""
    real = found.image < 3
    order = found.plane[real].argsort()
    assert found.plane[real][order].tolist() == planes
    assert torch.stack([found.image, found.channel], 1)[real][order].tolist() == MASK.nonzero().tolist()
    assert not found.tokens[~real].any()
    return found.tokens[real][order]


@options
@pytest.mark.parametrize("form", ["mask", "static plan", "stack", "list", "masked list"])
def test_each_call_form_gives_the_tokens_of_its_planes(form, keywords):
    model, planes = build(**keywords), MASK.flatten().nonzero()[:, 0].tolist()
    x, call = X, {"mask": MASK}
    if form == "static plan":
        call = {"plan": model.plan(X, mask=MASK, static=True)}
    elif form == "stack":
        x, call, planes = X[MASK][None, ..., :8], {"plan": model.plan(Selection.stacked(MASK, 8, 8))}, list(range(6))
    elif form == "list":
        x, planes = [image[kept] for image, kept in zip(X, MASK, strict=True)], list(range(6))
        call = {"channels": [kept.nonzero()[:, 0] for kept in MASK]}
    elif form == "masked list":  # The middle image is of another size on the same grid, so it is planned apart.
        x = [X[0], torch.nn.functional.pad(X[1], (0, 1)), X[2]]
    found = model.forward_tokens(x, **call)
    features, tokens = expected_of(model)
    if form == "stack":
        square = model.forward_tokens(X[..., :8], mask=MASK)
        features, tokens = square.features, in_order(square, MASK.flatten().nonzero()[:, 0].tolist())
    close((found.features, model(x, **call), in_order(found, planes)), (features, features, tokens))
    means = torch.stack([own.mean(0) for own in tokens.split([1, 3, 2])])
    close(model.feature_map(x, **call), means.mT.unflatten(2, (2, -1)))


def test_a_list_of_batches_numbers_its_planes_through():
    model, x = build(), X[:, :2]
    close(model.forward_tokens([x[:1], x[1:]], channels=[3, 1]), model.forward_tokens(x, channels=[3, 1]))


@options
def test_a_vit_has_one_plane_per_image(keywords):
    model = build(chvit.vit_tiny, **keywords)
    each = [by_hand(model, image, [0]) for image in X]
    found = model.forward_tokens([X[0], torch.nn.functional.pad(X[1], (0, 1)), X[2]])
    close((found.features, model(X)), (torch.stack([features for features, _ in each]),) * 2)
    close(found.tokens, torch.cat([tokens for _, tokens in each]))
    assert found.image.tolist() == found.plane.tolist() == [0, 1, 2]
    close(model.feature_map(X), found.tokens.mT.unflatten(2, (2, 3)))
    assert model.has_patch_tokens and not chvit.multivit_tiny(depth=1).has_patch_tokens


@pytest.mark.parametrize("keywords", [{}, OPTIONS, {"untied": True}], ids=["plain", "options", "untied"])
def test_chosen_patches_are_encoded_alone_and_the_rest_never_read(keywords):
    model, patches = build(**keywords), torch.rand(3, 4, 6).argsort(2)[:, :, :2]
    shown = torch.zeros(3, 4, 6).scatter(2, patches, 1).view(3, 4, 2, 3).repeat_interleave(4, 2).repeat_interleave(4, 3)
    x = X.masked_fill(shown == 0, torch.nan)
    found, expected = model.forward_tokens(x, mask=MASK, patches=patches), expected_of(model, patches)
    got = found.features, in_order(found, MASK.flatten().nonzero()[:, 0].tolist())
    close(got, expected)
    close(gradients(model, torch.cat([got[0], *got[1]])), gradients(model, torch.cat([expected[0], *expected[1]])))
    close(model(x, mask=MASK, patches=patches), found.features)
    with use_backend("reference"):  # Under vmap the plan is made in standard operators.
        close(torch.func.vmap(lambda x: model(x, mask=MASK, patches=patches))(x[None])[0], found.features)


@pytest.mark.parametrize("factory", [chvit.channelvit_tiny, chvit.vit_tiny])
def test_the_options_are_saved_and_follow_other_channels(factory, tmp_path):
    model = build(factory, channel_names=list("abcd"), **OPTIONS)
    model.save(tmp_path / "m.safetensors")
    torch.save(model.state_dict(), tmp_path / "m.pth")
    close(chvit.load(tmp_path / "m.safetensors")(X), model(X))
    close(chvit.load(tmp_path / "m.pth", num_heads=2)(X), model(X))
    close(chvit.with_channels(model, ["d", "b"])(X[:, :2]), model(X[:, :2], channels=["d", "b"]))
    (last,) = model.get_intermediate_layers(X)
    close(last[:, 3:], model.forward_tokens(X).tokens.reshape(3, -1, 16))
    earlier = model.get_intermediate_layers(X, n=2)[0][:, 0]
    close(model.encode_packed(*model.packed_tokens(X), n=2), torch.cat([earlier, model(X)], 1))


def test_the_options_leave_the_other_initial_weights_alone():
    states = []
    for keywords in {}, OPTIONS:
        torch.manual_seed(0)
        states.append(chvit.channelvit_tiny(depth=1, **keywords).state_dict())
    assert {key.split(".")[0] for key in states[1].keys() - states[0].keys()} == {"memory", "pool"}
    close({key: states[1][key] for key in states[0]}, states[0], atol=0, rtol=0)


def test_relevance_passes_through_the_gate_and_skips_the_memory_tokens():
    model, x, attention = build(num_classes=2, **OPTIONS), X[:1], []
    got, last = maps.relevance(model, x, 1, plain_gradient=True), maps.cls_attention(model, x)
    close(last.flatten(2), model.get_last_selfattention(x)[:, :, 0, 3:])
    for block in model.blocks:
        block.attn.attn_drop.register_forward_hook(lambda _, __, maps: attention.append(maps))
    (tokens,) = model.get_intermediate_layers(x)[0]
    k, v = model.pool.kv(tokens[3:]).view(-1, 2, 2, 8).permute(1, 2, 0, 3)
    pooling = (model.pool.query.view(2, 1, 8) @ k.mT / 8**0.5).softmax(-1)
    score = model.head(tokens[0] * model.pool.proj((pooling @ v).flatten()).sigmoid())[1]
    *grads, d_pooling = torch.autograd.grad(score, [*attention, pooling])
    row = torch.cat([x.new_tensor([1, 0, 0]), (pooling * d_pooling).clamp(min=0).mean(0)[0]])
    for weights, grad in zip(attention[::-1], grads[::-1], strict=True):
        row = row + row @ (weights * grad).clamp(min=0).mean(1)[0]
    close(got.flatten(), row[3:])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m(X, patches=torch.zeros(3, 4, 2).long()), "the number 0 twice"),
        (lambda m: m(X, patches=torch.full((3, 4, 1), 6)), "has the patches 0 to 5"),
        (lambda m: m(X, patches=torch.zeros(3, 2).long()), r"needs integers \[3, 4, V\]"),
        (lambda m: m(X, patches=torch.ones(3, 4, 6).bool()), "needs integers"),
        (lambda m: m(list(X), patches=torch.zeros(3, 4, 1).long()), "with a plan or a list"),
        (lambda m: m.plan(Selection.stacked(MASK, 8), patches=torch.zeros(5, 1).long()), "5 rows, and plane 5 is kept"),
        (lambda m: m.feature_map(X, patches=torch.zeros(3, 4, 1).long()), "needs every patch"),
        (lambda m: m.feature_map([X, X[..., :8]]), "2 x 3 and of 2 x 2 patches"),
        (lambda m: m.forward_tokens([X[0], X[1, ..., :8]]), "takes a list of batches"),
        (lambda m: m(X, output="patches"), "it needs 'features', 'tokens' or"),
        (lambda _: build(chvit.vit_tiny)(X, patches=torch.zeros(3, 4, 1).long()), "needs a ChannelViT"),
        (lambda _: build(memory_tokens=-1), "whole number of 0 or more"),
        (lambda _: build(gated_pool="yes"), "True or False"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(chvit.InputError, match=message):
        call(build())
