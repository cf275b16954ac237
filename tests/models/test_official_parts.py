"""Code that reaches inside the official model: each attribute and call works here, or raises with the remedy."""

import copy

import pytest
import torch
import torch.nn.functional as F
from lib.plain_model import PlainChannelViT
from torch import nn

import chvit
from tests.models.common import SMALL, golden, golden_model, gradients

X = torch.randn(3, 6, 32, 32, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
close = torch.testing.assert_close


def by_hand(model, x, extra):
    """The official forward pass, from the model's parts."""
    tokens, (height, width) = model.patch_embed(x, extra), x.shape[2:]
    tokens, *count = (
        tokens if isinstance(tokens, tuple) else (tokens, x.shape[1]) if model.reads == "tokens" else [tokens]
    )
    tokens = torch.cat([model.cls_token.expand(len(x), model.num_extra_tokens, -1), tokens], 1)
    tokens = model.pos_drop(tokens + model.interpolate_pos_encoding(tokens, height, width, *count))
    for block in model.blocks:
        attended, maps = block.attn(block.norm1(tokens))
        close(maps, block(tokens, return_attention=True))
        tokens = tokens + block.drop_path(attended)
        tokens = tokens + block.drop_path(block.mlp(block.norm2(tokens)))
    return model.norm(tokens)[:, 0]


@pytest.mark.parametrize(
    ("name", "case"),
    [("channelvit", case) for case in ("subset", "single", "wide", "single_larger")]
    + [("hcs_channelvit", "per_sample"), ("vit", "all"), ("vit", "wide")],
)
def test_the_parts_called_alone_give_the_official_features(name, case):
    stored = golden(name)
    extra = {"channels": stored.get(f"{case}/channels")}
    close(by_hand(golden_model(name), stored[f"{case}/images"].double(), extra), stored[f"{case}/features"])


@pytest.mark.parametrize("name", ["hcs_channelvit", "vit"])
def test_the_patch_embedding_samples_alone_and_its_switch_takes_effect(name):
    model = golden_model(name, hcs="batch").train()
    whole = copy.deepcopy(model).eval()(X)
    torch.manual_seed(1)
    sampled = by_hand(model, X, None)
    torch.manual_seed(1)
    close(model(X), sampled)
    assert not torch.allclose(sampled, whole)
    model.hcs = "balanced"
    for switch in model.patch_embed, model:
        switch.enable_sample = False
        close(model(X), whole)
        assert model.config["hcs"] is None
        switch.enable_sample = True
        assert model.hcs == "balanced"
    model.patch_embed.eval()
    close(model(X), whole)


def test_a_vit_ignores_the_ids_of_official_batches():
    model = golden_model("vit")
    for ids in range(2), range(8, 14), [5, 4, 3, 2, 1, 0]:
        close(model(X, {"channels": torch.tensor([list(ids)] * 3), "label": 0}), model(X))


def test_drop_path_can_be_set_removed_or_given():
    model, x = golden_model(hcs=None).train(), X[:, :2]
    plain = model(x, channels=[0, 1])
    model.blocks[0].drop_path.drop_prob = 0.9
    assert not torch.allclose(model(x, channels=[0, 1]), plain)
    factors, mask = torch.ones(3, 4), torch.tensor([[1, 0], [1, 1], [0, 1]]).bool()
    factors[1] = 0  # Image 1 is the longest, so it is packed first.
    given = model(x, channels=[0, 1], mask=mask, drop_path=factors)
    model.blocks[0].drop_path = nn.Identity()
    close(given[[0, 2]], model(x, channels=[0, 1], mask=mask)[[0, 2]])
    close(given[1], model.norm(model.cls_token + model.pos_embed[:, :1])[0, 0])
    with pytest.raises(chvit.InputError, match=r"drop_path has shape \[3, 2\]; it needs \[3, 4\]"):
        model(X, drop_path=torch.ones(3, 2))


def test_hooks_on_every_layer_are_called_and_get_the_attention_maps():
    model, seen = golden_model("hcs_channelvit", hcs=None), {}
    expected, maps = model(X), model.get_last_selfattention(X)
    leaves = {name: part for name, part in model.named_modules() if not list(part.children())}
    for name, part in leaves.items():
        part.register_forward_hook(lambda _, __, out, name=name: seen.update({name: out}))
    close(model(X), expected)
    assert leaves.keys() - seen.keys() == {"head", "blocks.0.drop_path", "blocks.1.drop_path"}
    close(seen["blocks.1.attn.attn_drop"], maps)
    mask = torch.rand(3, 6) < 0.7
    close(model(X, mask=mask), golden_model("hcs_channelvit")(X, mask=mask))


@pytest.mark.parametrize("targets", [["proj"], ["channel_embed", "qkv", "fc1"]])
def test_lora_trains_and_merges(targets):
    from peft import LoraConfig, get_peft_model

    model, mask = golden_model("hcs_channelvit", torch.float32, hcs=None), torch.rand(3, 6) < 0.7
    before = model(X.float(), mask=mask)
    adapted = get_peft_model(model, LoraConfig(r=2, target_modules=targets))
    trained = [parameter for parameter in adapted.parameters() if parameter.requires_grad]
    starts, optimizer = [p.detach().clone() for p in trained], torch.optim.SGD(trained, 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        adapted(X.float(), mask=mask)[:, 0].sum().backward()
        optimizer.step()
    assert not any(map(torch.equal, trained, starts))
    after = adapted(X.float(), mask=mask)
    assert (after - before).abs().max() > 1e-2
    close(adapted.merge_and_unload()(X.float(), mask=mask), after, atol=1e-4, rtol=0)


def test_a_subclass_s_own_methods_take_effect_or_are_refused():
    class Shifted(chvit.ChannelVisionTransformer):
        def prepare_tokens(self, x, extra_tokens=None):
            return super().prepare_tokens(x, extra_tokens).roll(1, 2)

    class Placeless(chvit.ChannelVisionTransformer):
        def interpolate_pos_encoding(self, *_):
            return 0

    model = Shifted(**SMALL).double()
    tokens = model.prepare_tokens(X)
    for block in model.blocks:
        tokens = block(tokens)
    close(model(X), model.norm(tokens)[:, 0])
    close(model.get_intermediate_layers(X)[0], model.norm(tokens))
    with pytest.raises(chvit.InputError, match="override prepare_tokens too"):
        Placeless(**SMALL)(X.float())


@pytest.mark.parametrize("part", ["patch_embed", "blocks.1"])
def test_a_part_replaced_by_an_official_style_one_is_refused_with_the_remedy(part):
    model = golden_model()
    model.set_submodule(part, nn.Tanh())
    with pytest.raises(chvit.InputError, match="prepare_tokens"):
        model(X)


def test_from_official_refuses_what_it_would_drop():
    class WithHead(PlainChannelViT):
        def forward(self, x, ids):
            return F.normalize(super().forward(x, ids))

    class Renamed(PlainChannelViT):
        pass

    sizes = 32, 8, 6, 32, 2, 2, False
    module = Renamed(*sizes)
    assert chvit.from_official(module).cls_token is module.cls_token
    with pytest.raises(chvit.InputError, match="the module has its own forward"):
        chvit.from_official(WithHead(*sizes))
    module.blocks[0].attn.forward = lambda x: x
    with pytest.raises(chvit.InputError, match=r"blocks\.0\.attn has its own forward"):
        chvit.from_official(module)
    module.register_forward_hook(lambda *_: None)
    with pytest.raises(chvit.InputError, match="a forward hook"):
        chvit.from_official(module)


def test_by_default_the_position_table_is_that_of_the_official_code_on_the_device():
    class OnGpu(torch.Tensor):
        is_cuda = True

    model = golden_model()
    table = model.pos_embed[0, 1:].detach()
    assert model.resample_native is None and not torch.allclose(model._positions(table, 32, 32)[0], table)
    assert torch.equal(model._positions(table.as_subclass(OnGpu), 32, 32), table)
    assert gradients(model, model(X))["pos_embed"].any()


def test_attention_can_be_hooked_patched_or_replaced_as_officially():
    model, seen, mask = golden_model(), [], torch.rand(3, 6) < 0.7
    expected, maps = model(X, mask=mask), model.get_last_selfattention(X)
    with model.blocks[1].attn.register_forward_hook(lambda _, __, out: seen.append(out[1])):
        model(X)
    close(seen, [maps])
    plain = PlainChannelViT(32, 8, 6, 32, 2, 2, fused=False).double()
    plain.load_state_dict(model.state_dict())
    model.blocks[0].attn, model.blocks[1].attn.forward = plain.blocks[0].attn, lambda x: (plain.blocks[1].attn(x), None)
    model.blocks = nn.ModuleList(model.blocks)
    close(model(X, mask=mask), expected)


@pytest.mark.parametrize(
    ("part", "name", "value", "message"),
    [
        ("blocks.1.mlp", "act", nn.ReLU(), "act is a ReLU, not a GELU"),
        ("blocks.1.attn", "scale", 30.0, "scale is 30.0, not 0.25"),
        ("blocks.1.norm2", "eps", 0.1, "eps is 0.1"),
    ],
)
def test_an_edit_takes_effect_and_is_not_lost_in_saving_or_converting(tmp_path, part, name, value, message):
    model = golden_model()
    setattr(model.get_submodule(part), name, value)
    assert not torch.allclose(model(X), golden_model()(X))
    for lose in lambda: model.save(tmp_path / "m.safetensors"), lambda: chvit.from_official(model):
        with pytest.raises(chvit.InputError, match=message):
            lose()


@pytest.mark.parametrize(
    ("part", "name", "value"), [("patch_embed.proj", "stride", (1, 4, 4)), ("blocks.1", "drop_path", nn.Dropout())]
)
def test_an_edit_that_cannot_take_effect_is_refused(part, name, value):
    model = golden_model().train()
    setattr(model.get_submodule(part), name, value)
    with pytest.raises(chvit.InputError, match=name):
        model(X)


def test_training_draws_a_factor_for_each_image_and_branch():
    model = golden_model(hcs=None, drop_path_rate=0.5).train()
    torch.manual_seed(3)
    factors = torch.cat([torch.ones(3, 2), 2.0 * (torch.rand(4, 3)[2:] >= 0.5).T], 1)
    torch.manual_seed(3)
    close(model(X), model(X, drop_path=factors))
