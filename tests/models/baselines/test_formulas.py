"""What has no golden file, against its formula written out."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import chvit
from chvit.models.channelvit import with_mean_embedding
from chvit.models.classifiers import make_classifier
from chvit.sampling import drop_channels
from tests.models.baselines.small import close, differ, images, small


def attend(attention, queries, keys):
    q, (_, k, v) = attention.qkv(queries).chunk(3, -1)[0], attention.qkv(keys).chunk(3, -1)
    q, k, v = (part.unflatten(-1, (2, 8)).transpose(1, 2) for part in (q, k, v))
    return attention.proj(((q @ k.mT / 8**0.5).softmax(-1) @ v).transpose(1, 2).flatten(2))


@pytest.mark.parametrize("name", ["fan", "fan_linear"])
def test_fan(name):
    model, x = small(name), images(2, 4, 27, 44)
    z = model.prepare_tokens(x)
    close(z, model.prepare_tokens(x[:, :, :24, :40]))
    for block in model.blocks:
        z = z + block.ls1.gamma * attend(block.attn, block.norm1(z), block.norm1(z))
        part, normed = block.mlp, block.norm2(z)
        hidden = part.fc1(normed)
        values = part.norm(part.fc2(hidden + F.gelu(part.local(hidden.mT.unflatten(2, (3, 5)))).flatten(2).mT))
        gates = []
        for head, (q, k) in enumerate(zip(part.query(normed).chunk(2, -1), normed.chunk(2, -1), strict=True)):
            gates.append((k.mean(-1).softmax(1)[:, None] @ q.softmax(1)).sigmoid() * part.temperature[head])
        z = z + block.ls2.gamma * torch.cat(gates, -1) * values
    cls = model.cls_token.expand(2, 1, -1)
    for block in model.class_blocks:
        cls = cls + block.ls1.gamma * attend(block.attn, block.norm1(cls), block.norm1(torch.cat([cls, z], 1)))
        cls = cls + block.ls2.gamma * block.mlp(block.norm2(cls))
    close(model(x), model.norm(cls[:, 0]))


def test_fan_small_has_the_published_size():
    with torch.device("meta"):
        model = chvit.hcs_fan_small_12_p16_224(num_classes=1000)
    assert round(sum(map(torch.numel, model.parameters())) / 1e6) == 28
    assert [conv.out_channels for conv in model.patch_embed.proj[::3]] == [48, 96, 192, 384]


def test_multivit_max():
    model, x = small("multivit_max"), images()
    close(model(x[:, :2], channels=[3, 1]), model.mlp(model.vits[3](x[:, :1]).maximum(model.vits[1](x[:, 1:2]))))


def test_multivit_gives_idle_vits_a_gradient_of_zero():
    model = small("multivit").train()
    model(images(2, 1), channels=["ER"]).square().sum().backward()
    assert [any(p.grad.any() for p in vit.parameters()) for vit in model.vits] == [False, True, False, False]


def test_untied_filters():
    tied, untied, x = small("channelvit"), small("untied"), images(2, 2)
    untied.load_state_dict(tied.state_dict())
    close(untied(x, channels=[3, 1]), tied(x, channels=[3, 1]))
    change = torch.randn(16, 4, 1, 8, 8).double()
    untied.patch_embed.proj.weight.data += change
    expected = tied.prepare_tokens(x, channels=[3, 1])
    added = [F.conv2d(x[:, plane, None], change[:, id_], stride=8).flatten(2).mT for plane, id_ in enumerate([3, 1])]
    close(untied.prepare_tokens(x, channels=[3, 1]), expected + F.pad(torch.cat(added, 1), (0, 0, 1, 0)))


def test_mean_embedding():
    model, x = small("channelvit"), images(2, 2)
    after, built = with_mean_embedding(model), small("mean_embedding")
    built.load_state_dict(model.state_dict())
    close(after.patch_embed.embeddings(), model.patch_embed.embeddings().mean(0).expand(4, -1))
    close(built(x, channels=[0, 1]), after(x, channels=[3, 2]))
    differ(model(x, channels=[0, 1]), model(x, channels=[3, 2]))
    with pytest.raises(chvit.InputError, match="no channel embeddings"):
        with_mean_embedding(small("vit"))


def test_input_drop_of_a_vit_is_dropout_of_planes():
    model, seen = small("vit", input_drop=0.25), []
    model.patch_embed.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    for training in False, True:
        model.train(training).prepare_tokens(torch.ones(2000, 4, 8, 8).double())
    assert (seen[0] == 1).all()
    assert seen[1].amin((2, 3)).equal(seen[1].amax((2, 3))) and seen[1].unique().tolist() == pytest.approx([0, 4 / 3])
    counts = (seen[1][:, :, 0, 0] > 0).sum(1).bincount() / 2000
    assert counts.tolist() == pytest.approx([1 / 256, 12 / 256, 54 / 256, 108 / 256, 81 / 256], abs=0.035)


def test_dropped_channels_leave_at_least_one_of_those_there():
    keep = drop_channels(torch.tensor([[True, False, True]]).expand(20000, 3), 0.5)
    assert keep.any(1).all() and keep.double().mean(0).tolist() == pytest.approx([0.625, 0, 0.625], abs=0.015)


@pytest.mark.parametrize("name", ["channelvit", "multivit"])
def test_input_drop_of_other_models_leaves_channels_out(name):
    model, x = small(name, input_drop=0.5), images()
    torch.manual_seed(1)
    dropped = model.train()(x)
    torch.manual_seed(1)
    keep = drop_channels(torch.ones(3, 4).bool(), 0.5)
    close(dropped, model.eval()(x, mask=keep))
    differ(dropped, model(x))


@pytest.mark.parametrize("kind", ["separate", "embedding", "one_hot"])
def test_classifiers_are_told_the_combination(kind):
    head, features = make_classifier(kind, 8, 3, 5).double(), torch.randn(7, 8).double()
    for parameter in head.parameters():
        parameter.data.normal_()
    keep = torch.tensor([bits[::-1] for bits in itertools.product([False, True], repeat=3)][1:])
    if kind == "separate":
        expected = torch.stack([F.linear(features[i], head.weight[i], head.bias[5 * i : 5 * i + 5]) for i in range(7)])
    else:
        codes = head.embed.weight.T if kind == "embedding" else torch.eye(3).double()
        both = torch.cat([features, torch.stack([codes[row].sum(0) for row in keep])], 1)
        expected = head.fc2(F.linear(both, torch.cat([head.fc1.weight, head.code.weight], 1), head.fc1.bias).relu())
    close(head(features, keep), expected)
    with pytest.raises(chvit.InputError, match="no channel"):
        head(features, torch.zeros_like(keep))


def test_too_many_combinations():
    with pytest.raises(chvit.InputError, match=r"18 channels.*'embedding' or 'one_hot'"):
        make_classifier("separate", 384, 18, 17)
