"""`chvit.accelerate` against the models' own code, by the error rule."""

import copy
import logging
import pickle
from functools import partial

import huggingface_hub
import peft
import pytest
import skimage.data
import timm
import torch
import transformers
from timm.layers import SwiGLU
from timm.models.vision_transformer import ResPostBlock, VisionTransformer
from torch import nn

import chvit
from chvit_kernels import tiles, use_backend
from chvit_kernels.backends import recording
from tests.proof import DEVICE, assert_error_rule

close = torch.testing.assert_close
TIMM = {"img_size": 16, "patch_size": 8, "embed_dim": 32, "depth": 3, "num_heads": 2, "num_classes": 5}
SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 16, "patch_size": 8}
ATTENTION, NORM, MLP = "varlen_attention", "linear_add_layer_norm", "mlp"
ALL = {ATTENTION, NORM, MLP}


def of_timm(**keywords):
    return VisionTransformer(**TIMM | keywords)


def of_hub(family, head="Model", **settings):
    config = getattr(transformers, f"{family}Config")(**SIZES | {"intermediate_size": 48} | settings)
    return getattr(transformers, family + head)(config)


# Each model, and the ops that it then runs on.
MODELS = {
    "timm": (of_timm, ALL),
    "LayerScale, drop-path, registers": (partial(of_timm, init_values=0.1, drop_path_rate=0.5, reg_tokens=2), ALL),
    "no bias": (partial(of_timm, qkv_bias=False, proj_bias=False, norm_layer=partial(nn.LayerNorm, bias=False)), ALL),
    "SwiGLU": (partial(of_timm, mlp_layer=SwiGLU, act_layer=nn.SiLU, init_values=0.1), {ATTENTION, NORM}),
    "QK-norm": (partial(of_timm, qk_norm=True), ALL),
    "RMSNorm and tanh GELU": (partial(of_timm, norm_layer="rmsnorm", act_layer="gelu_tanh"), {ATTENTION}),
    "dropout": (partial(of_timm, proj_drop_rate=0.2, attn_drop_rate=0.2, drop_path_rate=0.5), set()),
    "RoPE": (partial(timm.create_model, "vit_small_patch16_rope_224", **TIMM), {MLP}),
    "ViT": (partial(of_hub, "ViT", "ForImageClassification"), ALL),
    "ViT with dropout": (partial(of_hub, "ViT", hidden_dropout_prob=0.2), {ATTENTION}),
    "DINOv2": (partial(of_hub, "Dinov2", drop_path_rate=0.3), ALL),
    "DINOv2 with registers and SwiGLU": (
        partial(of_hub, "Dinov2WithRegisters", use_swiglu_ffn=True),
        {ATTENTION, NORM},
    ),
    "MAE": (partial(of_hub, "ViTMAE", mask_ratio=0.25), ALL),
}
X = torch.randn(4, 3, 16, 16)


def pair(name):
    """The model with weights large enough that every term shows, and an accelerated copy."""
    model = MODELS[name][0]()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model, chvit.accelerate(copy.deepcopy(model))


def passes(model, x=X, **keywords):
    """The output and the gradient of all parameters, from one seed."""
    torch.manual_seed(1)
    model.zero_grad()
    out = model(x.to(next(model.parameters())), **keywords)
    out = out if isinstance(out, torch.Tensor) else out[0]
    (out * torch.linspace(-1, 2, out.numel()).sin().view(out.shape).to(out)).sum().backward()
    return out.detach(), torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def assert_as_its_source(model, fast, x=X, backend="auto", **keywords):
    with use_backend(backend), recording() as ran:
        got = passes(fast, x, **keywords)
    exact = copy.deepcopy(model).double()
    for results in zip(got, passes(model, x, **keywords), passes(exact, x, **keywords), strict=True):
        assert_error_rule(*results)
    return ran


@pytest.mark.parametrize("name", MODELS)
def test_training_gives_the_same_outputs_gradients_and_draws(name):
    model, fast = (each.double().train() for each in pair(name))
    with use_backend("torch"), recording() as ran:
        got = passes(fast)
    close(got, passes(model))
    assert ALL & ran.keys() == MODELS[name][1]
    assert [(key, type(p)) for key, p in fast.named_parameters()] == [
        (key, type(p)) for key, p in model.named_parameters()
    ]
    close(fast.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.kernel
@pytest.mark.parametrize("backend", ["triton"] if DEVICE.type == "cuda" else ["triton", "cpu"])
@pytest.mark.parametrize("name", ["LayerScale, drop-path, registers", "no bias", "SwiGLU", "QK-norm", "RoPE", "DINOv2"])
def test_the_kernels_keep_the_error_rule(name, backend):
    ran = assert_as_its_source(*(each.eval().to(DEVICE) for each in pair(name)), X[:1], backend)
    assert all(ran[op] == {backend} for op in MODELS[name][1])


@pytest.mark.kernel
@pytest.mark.slow_except(name="facebook/dinov2-small", backend="auto")
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "google/vit-base-patch16-224"])
@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_real_weights(name, backend):
    try:
        for file in "config.json", "model.safetensors":
            huggingface_hub.hf_hub_download(name, file)
    except Exception as error:
        pytest.skip(f"the Hugging Face Hub cannot be reached: {type(error).__name__}")
    # On noise, a trained ViT amplifies rounding so much that its own two ways to attend break the rule between them.
    photograph = torch.from_numpy(skimage.data.astronaut()).permute(2, 0, 1)[None] / 127.5 - 1
    x = nn.functional.interpolate(photograph, (64, 96), mode="area")
    model = transformers.AutoModel.from_pretrained(name).to(DEVICE)
    fast = chvit.accelerate(copy.deepcopy(model))
    # The interpreter's time goes by the number of tiles.
    large = {"BLOCK_M": 32, "BLOCK_N": 1024, "BLOCK_K": 512, "PROGRAMS": 1, "num_warps": 4, "num_stages": 2}
    keys = [f"{kernel}/float" for kernel in ("mlp_forward", "mlp_backward", "linear_dweight")]
    with tiles.override(dict.fromkeys(keys, large) if DEVICE.type == "cpu" else {}):
        assert assert_as_its_source(model, fast, x, backend, interpolate_pos_encoding=True).keys() >= ALL


def test_a_small_layer_scale_survives_float16():
    model = of_timm(init_values=1e-6)
    fast, tokens = chvit.accelerate(copy.deepcopy(model)), 1e-6 * torch.randn(2, 5, 32)
    with torch.autocast("cpu", torch.float16), use_backend("torch"):
        close(fast.blocks(tokens) - tokens, model.blocks(tokens) - tokens, rtol=0.02, atol=1e-9)


def test_timms_own_methods():
    model, fast = pair("LayerScale, drop-path, registers")
    mask = torch.rand(4, 1, 7, 7) > 0.3
    for call in (
        lambda own: own.forward_intermediates(X, [0, 1], stop_early=True),
        lambda own: own.forward_features(X, attn_mask=mask | torch.eye(7).bool()),
        lambda own: own.blocks[:2](own.patch_embed(X)),
        lambda own: timm.models.create_feature_extractor(own, ["blocks.1"])(X),
        lambda own: torch.func.grad(lambda x: own(x).sum())(X),
        lambda own: own.set_grad_checkpointing() or passes(own.train()),
    ):
        close(call(fast.eval()), call(model.eval()), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["ViT", "DINOv2"])
def test_transformers_own_methods(name, tmp_path):
    model, fast = (each.eval() for each in pair(name))
    for _ in range(2):  # The first request leaves hooks behind.
        with recording() as ran:
            close(fast(X, output_hidden_states=True).hidden_states, model(X, output_hidden_states=True).hidden_states)
        assert ATTENTION in ran
    for each in model, fast:
        each.set_attn_implementation("eager")
        each.gradient_checkpointing_enable()
    close(fast(X, output_attentions=True).attentions, model(X, output_attentions=True).attentions)
    close(passes(fast.train()), passes(model.train()), atol=1e-4, rtol=1e-4)
    fast.save_pretrained(tmp_path)
    close(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_each_hook_sees_what_it_saw():
    model, fast = (each.eval() for each in pair("LayerScale, drop-path, registers"))
    for name in dict(model.blocks[1].named_modules(prefix="blocks.1")):
        seen = [], []
        for own, found in zip((model, fast), seen, strict=True):
            hook = own.get_submodule(name).register_forward_hook(lambda *call, found=found: found.append(call[2]))
            with hook, use_backend("torch"):
                found.append(own(X))
        close(*seen, msg=name)


def test_lora_added_afterwards_trains_on_the_fused_attention():
    config, results = peft.LoraConfig(target_modules=["qkv", "fc2"], init_lora_weights=False), []
    for own in pair("timm"):
        torch.manual_seed(0)
        with recording() as ran:
            results.append(passes(peft.get_peft_model(own.double(), config)))
    close(*results)
    assert ATTENTION in ran


def test_copies_pickles_and_compiled_models_stay_accelerated():
    model, fast = (each.eval() for each in pair("DINOv2"))
    compiled = torch.compile(fast, backend="aot_eager", fullgraph=True)
    for own in copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), chvit.accelerate(fast), compiled:
        with recording() as ran:
            close(passes(own), passes(model), atol=1e-4, rtol=1e-4)
        assert ATTENTION in ran


def test_it_says_what_it_fused_and_leaves_the_modes_and_the_seed(caplog):
    model = MODELS["SwiGLU"][0]()
    model.blocks[0].eval()
    state, modes = torch.get_rng_state(), [part.training for part in model.modules()]
    with caplog.at_level(logging.INFO, "chvit"):
        assert chvit.accelerate(model) is model
    assert "3 block(s): fused: attention, the add and the norm; as before: the MLP" in caplog.text
    assert torch.equal(state, torch.get_rng_state()) and modes == [part.training for part in model.modules()]


def with_another_scale():
    model = of_timm(init_values=1e-5)
    model.blocks[2].attn.fused_attn, model.blocks[2].attn.scale = False, 200.0
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: timm.create_model("resnet10t"), "no block that accelerate knows"),
        (partial(of_timm, block_fn=ResPostBlock), "no block that accelerate knows, but ResPostBlock"),
        (lambda: of_timm().to("meta"), "meta device"),
        (partial(timm.create_model, "eva02_tiny_patch14_224", depth=1), "would gain nothing"),
        (with_another_scale, "gives another output"),
    ],
)
def test_what_it_does_not_know_is_refused_and_unchanged(make, message):
    model = make()
    kinds = [type(part) for part in model.modules()]
    with pytest.raises(chvit.InputError, match=message):
        chvit.accelerate(model)
    assert kinds == [type(part) for part in model.modules()]
