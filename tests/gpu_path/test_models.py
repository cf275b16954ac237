"""Every model of the catalog, at its own depth and width: forward, backward, and in eval mode.

By default each runs on one architecture and in one dtype, and each of those is covered. CHVIT_COMPILE_ALL=1 runs the
whole product. Only the first card is the current device, so the other cases show an op that launches on the wrong one.
"""

import itertools

import pytest
import torch
from torch import nn

from chvit.models.catalog import MODELS, by_name
from chvit_kernels.backends import recording
from tests import null_gpu
from tests.gpu_path.cards import ARCHS, EVERYTHING, cards
from tests.gpu_route import assert_triton_ran

pytestmark = pytest.mark.null_gpu

DTYPES = torch.float32, torch.float16, torch.bfloat16
IMAGES, CHANNELS, SIDE = 16, 3, 224
CONVOLUTIONAL = "resnet18", "resnet50", "resnet152", "unet"
VARIANTS = "hcs_channelvit_small_untied", "channelvit_small_mean_embedding", "fan_small_12_p16_224_linear"
AXIAL = "axial_hcs_channelvit_small"
NAMES = [*MODELS, *VARIANTS, AXIAL]
# Models of one width share their compiled kernels. A model takes the first entry that is a part of its name.
COVER = {
    "small": (90, torch.bfloat16),
    "tiny": (86, torch.float32),
    "base": (80, torch.float16),
    "large": (100, torch.bfloat16),
    "unet": (120, torch.bfloat16),
    "": (89, torch.float16),
}


def cases():
    for name in NAMES:
        covering = next(setting for part, setting in COVER.items() if part in name)
        for arch, dtype in itertools.product(ARCHS, DTYPES) if EVERYTHING else [covering]:
            marks = [pytest.mark.oldest_torch] * (arch in (80, 90))
            yield pytest.param(name, arch, dtype, id=f"{name}-sm_{arch}-{str(dtype)[6:]}", marks=marks)


def build(name, device):
    entry = by_name(name.removeprefix("axial_"))
    keywords = entry.keywords | ({} if name in CONVOLUTIONAL else {"drop_path_rate": 0.1})
    keywords |= {"attention": "axial"} if name == AXIAL else {}
    with device:  # Drawing the weights takes no time there.
        return entry.build(in_chans=CHANNELS, img_size=SIDE, **keywords)


def test_the_cover_has_every_architecture_and_dtype():
    archs, dtypes = zip(*(case.values[1:] for case in cases()), strict=True)
    assert (set(archs), set(dtypes)) == (set(ARCHS), set(DTYPES))


@pytest.mark.parametrize(("name", "arch", "dtype"), list(cases()))
def test_a_model_trains_and_infers(name, arch, dtype):
    device = cards(arch)[0]
    model, images = build(name, device), torch.empty(IMAGES, CHANNELS, SIDE, SIDE, device=device)
    with recording() as ran, torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        trained = model(images)
        with torch.inference_mode():
            inferred = model.eval()(images)
    trained.sum().backward()
    assert trained.shape == inferred.shape and len(trained) == IMAGES
    assert [key for key, parameter in model.named_parameters() if parameter.grad is None] == []
    if name in CONVOLUTIONAL:
        assert not ran and null_gpu.counts()["launch: cuDNN"]
    else:
        assert_triton_ran(ran)


@pytest.mark.oldest_torch
@pytest.mark.parametrize("name", ["hcs_channelvit_base", "hcs_vit_base", "hcs_multivit_base", "resnet18"])
def test_data_parallel_on_two_cards(name):
    first, second = cards(80)[:2]
    model, images = build(name, first), torch.empty(2 * IMAGES, CHANNELS, SIDE, SIDE, device=first)
    devices = []
    model.register_forward_hook(lambda _, __, out: devices.append(out.device))
    with torch.autocast("cuda", torch.float16):
        out = nn.DataParallel(model, [first, second])(images)
    out.sum().backward()
    assert set(devices) == {first, second} and (len(out), out.device) == (2 * IMAGES, first)
    assert all(parameter.grad is not None for parameter in model.parameters())
