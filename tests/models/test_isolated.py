"""A ChannelViT with isolated attention is the one-channel model, run on each plane."""

import copy

import pytest
import torch

import chvit
from chvit.analysis import maps
from chvit.models.layers.calls import Selection
from tests.models.common import gradients
from tests.models.test_patch_tokens import MASK, X, build, in_order, options

close = torch.testing.assert_close


def joint(model):
    full = copy.deepcopy(model)
    full.attention = "full"
    return full


def alone(full, x, call, **keywords):
    """`call` on each plane of MASK, as an image of one channel."""
    image, channel = MASK.nonzero().T
    own = {name: value[image] if name == "drop_path" else value[MASK][:, None] for name, value in keywords.items()}
    return call(full, x[MASK][:, None], channels=channel[:, None], **own)


def means(by_plane):
    return torch.stack([own.mean(0) for own in by_plane.split(MASK.sum(1).tolist())])


@options
@pytest.mark.parametrize("form", ["mask", "static plan", "stack", "list", "chosen patches", "drop-path"])
def test_each_call_form(form, keywords):
    model, x, given = (
        build(attention="isolated", **keywords),
        X[..., :8],
        {},
    )  # At the native size, so the stored table.
    pixels, call, planes = x, {"mask": MASK}, MASK.flatten().nonzero()[:, 0].tolist()
    if form == "static plan":
        call = {"plan": model.plan(x, mask=MASK, static=True)}
    elif form == "stack":
        pixels, call, planes = x[MASK][None], {"plan": model.plan(Selection.stacked(MASK, 8, 8))}, list(range(6))
    elif form == "list":
        pixels, call = list(x), {"mask": list(MASK)}
    elif form == "chosen patches":
        given = {"patches": torch.rand(3, 4, 4).argsort(2)[..., :3]}
    elif form == "drop-path":
        given = {"drop_path": torch.rand(3, 4, dtype=torch.float64)}
    full = joint(model)
    found, each = model.forward_tokens(pixels, **call, **given), alone(full, x, type(full).forward_tokens, **given)
    got = torch.cat([model(pixels, **call, **given), found.features, *in_order(found, planes)])
    expected = torch.cat([means(each.features), means(each.features), *each.tokens[each.image.argsort()]])
    close((got, gradients(model, got)), (expected, gradients(full, expected)))


def test_images_of_other_sizes_in_one_pass():
    model, images = build(attention="isolated"), [X[0, :, :, :8], X[1, :2], X[2, :3, :4], X[1, :1, :, :8]]
    ids, full = [torch.arange(len(image)) for image in images], joint(model)
    expected = [full(image[:, None], channels=own[:, None]).mean(0) for image, own in zip(images, ids, strict=True)]
    close(model(images, channels=ids), torch.stack(expected))
    close(model([X, X[..., :4]]), torch.cat([model(X), model(X[..., :4])]))


def test_a_nan_stays_in_its_image():
    model, x = build(attention="isolated"), X.clone()
    x[1, 0] = torch.nan
    assert model(x, plan=model.plan(x, mask=MASK, static=True)).isnan().any(1).tolist() == [False, True, False]


def test_the_official_methods_give_an_entry_for_each_plane():
    model = build(attention="isolated", memory_tokens=1)
    for name in "prepare_tokens", "get_intermediate_layers", "get_last_selfattention":
        close(getattr(model, name)(X, mask=MASK), alone(joint(model), X, getattr(type(model), name)))
    close(model.encode_packed(*model.packed_tokens(X, mask=MASK), n=2)[:, 16:], model(X, mask=MASK))


def test_each_plane_is_explained_as_the_image_that_it_is():
    model = build(attention="isolated", num_classes=2)
    full, share = joint(model), 1 / MASK.sum(1)
    attention, relevance = maps.cls_attention(model, X, MASK), maps.relevance(model, X, 1, MASK, plain_gradient=True)
    for image, channel in MASK.nonzero().tolist():
        plane, scaled = X[image, channel][None, None], copy.deepcopy(full)
        scaled.head.weight.data *= share[image]
        close(attention[image, :, channel], maps.cls_attention(full, plane, channels=[channel])[0, :, 0] * share[image])
        close(
            relevance[image, channel], maps.relevance(scaled, plane, 1, channels=[channel], plain_gradient=True)[0, 0]
        )
    assert not relevance[~MASK].any()


def test_it_is_saved_and_compiles_whole(tmp_path):
    model = build(attention="isolated")
    model.save(tmp_path / "m")
    compiled = torch.compile(chvit.load(tmp_path / "m"), fullgraph=True, backend="aot_eager")
    close(compiled(X, plan=model.plan(X, mask=MASK, static=True)), model(X, mask=MASK))


def test_a_prepare_tokens_of_the_users_own_is_refused():
    model = build(attention="isolated")
    model.prepare_tokens = lambda x: x
    with pytest.raises(chvit.InputError, match="which image a plane is from"):
        model(X)
