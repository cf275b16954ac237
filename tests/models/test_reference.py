"""On the reference backend a model is standard operators, with all that PyTorch can do to those."""

import pytest
import torch
from lib.plain_model import PlainChannelViT

from chvit_kernels import use_backend
from tests.models.common import golden_model, gradients

X = torch.randn(3, 6, 16, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
MASK = torch.tensor([[1, 0, 0, 0, 0, 0], [1, 1, 0, 1, 1, 0], [0, 0, 1, 0, 0, 1]]).bool()
close = torch.testing.assert_close


def penalty(model, *arguments):
    x = X.clone().requires_grad_()
    return torch.autograd.grad(model(x, *arguments)[:, 0].sum(), x, create_graph=True)[0].square().sum((2, 3))


def per_image_gradients(model):
    def loss(weights, image):
        return torch.func.functional_call(model, weights, image[None])[0, 0]

    return torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), X)


def test_a_gradient_penalty_is_that_of_plain_pytorch():
    model, plain = golden_model(), PlainChannelViT(32, 8, 6, 32, 2, 2, fused=False).double()
    plain.load_state_dict(model.state_dict())
    with use_backend("reference"):
        got = torch.autograd.grad(penalty(model).sum(), model.blocks[0].attn.qkv.weight)
    close(got, torch.autograd.grad(penalty(plain, torch.arange(6)).sum(), plain.blocks[0].attn.qkv.weight))


@pytest.mark.parametrize("name", ["hcs_channelvit", "vit"])
def test_gradients_per_image(name):
    model = golden_model(name)
    with use_backend("reference"):
        got = per_image_gradients(model)
    expected = torch.autograd.grad(model(X[1:2])[0, 0], list(model.parameters()))
    close([grads[1] for grads in got.values()], list(expected))


def test_vmap_over_each_image_s_own_channels():
    model, ids = golden_model(), torch.tensor([[0, 1], [5, 2], [3, 0]])
    with use_backend("reference"):
        got = torch.func.vmap(lambda x, own: model(x[None], {"channels": own[None]})[0])(X[:, :2], ids)
    close(got, model(X[:, :2], channels=ids))


def test_torch_func_with_sampling_and_a_mask():
    model = golden_model(hcs="sample").train()
    torch.manual_seed(0)
    with use_backend("reference"):
        got = torch.func.grad(lambda x: model(x, mask=MASK)[:, 0].sum())(X)
    torch.manual_seed(0)
    x = X.clone().requires_grad_()
    close(got, torch.autograd.grad(model(x, mask=MASK)[:, 0].sum(), x)[0])


@pytest.mark.parametrize("statistics", [{}, {"pixel_mean": [*range(6)], "pixel_std": [*range(1, 7)]}])
@pytest.mark.slow_except(statistics={})
def test_onnxruntime_gives_the_features_for_other_masks_and_batch_sizes(tmp_path, statistics):
    import onnxruntime

    model, x = golden_model(dtype=torch.float32, **statistics), torch.randn(5, 6, 32, 32)
    batch = {0: torch.export.Dim.DYNAMIC}
    with use_backend("reference"):
        torch.onnx.export(
            model, (x[:3],), tmp_path / "m.onnx", kwargs={"mask": MASK}, dynamic_shapes={"x": batch, "mask": batch}
        )
    mask = torch.cat([~MASK, MASK[:2]])
    (got,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": x.numpy(), "mask": mask.numpy()})
    close(torch.from_numpy(got), model(x, mask=mask), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "use",
    [
        per_image_gradients,
        lambda model: gradients(model, penalty(model)),
        lambda model: torch.onnx.export(model, (X,)),
    ],
)
def test_other_backends_name_the_remedy(use):
    with pytest.raises(Exception, match=r'use_backend\("reference"\)'):
        use(golden_model())
