"""patch_embed against a convolution, image by image, in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from chvit_kernels import patch_embed, plan_planes, tiles
from chvit_kernels.patch_embed import layout
from chvit_kernels.patch_embed.layout import Inputs
from chvit_kernels.patch_embed.op import OP
from chvit_kernels.patch_embed.reference import embed_with
from tests.proof import DEVICE, DTYPES, assert_matches, in_nan, passes

pytestmark = pytest.mark.kernel
BACKENDS = ["triton", "torch", "reference"]
backends = pytest.mark.parametrize("backend", BACKENDS)
dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)
KEEP = torch.tensor([[1, 0, 1], [0, 1, 0], [1, 1, 1]]).bool()
IDS = torch.tensor([[4, 0, 2], [1, 3, 0], [2, 1, 0]])


def formula(images, keep, ids, weight, bias, channel_embed, pos_embed, cls_token, mean=None, std=None):
    tokens, size = [cls_token[None][:0]], weight.shape[1]
    for index, (image, kept, own) in enumerate(zip(images, keep, ids, strict=True)):
        planes, own = torch.stack([image[c] for c in kept.nonzero()[:, 0]]), own[kept]
        if mean is not None:
            wide = torch.promote_types(weight.dtype, torch.float32)
            at = (own,) if mean.dim() == 1 else (index, kept)
            planes = (planes.to(wide) - mean[at][:, None, None]) / std[at][:, None, None]
        planes = planes[:, None, : planes.shape[1] // size * size, : planes.shape[2] // size * size]
        projected = F.unfold(planes.to(weight.dtype), size, stride=size).mT @ weight.flatten(1).T
        table = pos_embed if pos_embed.dim() == 2 else pos_embed[int(len(own) == 1)]
        tokens += [cls_token[None], (projected + bias + channel_embed[own, None] + table).flatten(0, 1)]
    return torch.cat(tokens)


def parameters(images, size, width, dtype, tables=(2,), rest=None):
    patches = (images.shape[2] // size) * (images.shape[3] // size)
    others = [torch.randn(*shape, width).to(rest or dtype) for shape in ((), (5,), (*tables, patches), ())]
    return [in_nan(x) for x in ((torch.randn(width, size, size) / size).to(dtype), *others)]


def pixels(keep, height, breadth, dtype):
    """Planes that are not kept hold NaN."""
    return in_nan(torch.randn(*keep.shape, height, breadth).masked_fill(~keep[:, :, None, None], torch.nan).to(dtype))


def check(backend, images, weights, keep=KEEP, ids=IDS, cotangent=None, **stats):
    planes = plan_planes(keep, ids, device=DEVICE)
    if cotangent is None:
        cotangent = in_nan(torch.randn(int(keep.sum()) * weights[3].shape[-2] + len(keep), len(weights[0])))
    fixed, inputs = ([], [images, *weights]) if images.is_floating_point() else ([images], weights)

    def op(*args):
        x, *rest = *fixed, *args
        return patch_embed(x, planes, *rest, backend=backend, **stats)

    def plain(*args):
        x, *rest = *fixed, *args
        return formula(x, keep, ids, *rest, **stats)

    return assert_matches(op, plain, inputs, [cotangent])


def test_the_oracle_passes_gradcheck():
    images = torch.randn(3, 3, 5, 4, dtype=torch.float64, device=DEVICE)
    inputs = [x.requires_grad_() for x in (images, *parameters(images, 2, 3, torch.float64))]
    assert torch.autograd.gradcheck(lambda x, *rest: formula(x, KEEP, IDS, *rest), inputs, fast_mode=True)


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("size", [8, 14, 16])
@dtypes
def test_shipped_tiles(arch, size, dtype):
    images = pixels(KEEP, 3 * size + 1, 4 * size + 3, dtype)
    with tiles.override(tiles.table(arch)["tiles"]):
        check("triton", images, parameters(images, size, 136 if size == 8 else 24, dtype))


@pytest.mark.sanitize
@backends
@dtypes
@pytest.mark.parametrize("raw", [torch.uint8, torch.uint16, torch.float32], ids=str)
def test_raw_pixels_with_a_float32_stream(backend, dtype, raw):
    top = 255 if raw == torch.uint8 else 65535
    images = torch.randint(0, top + 1, (3, 3, 16, 24))
    images[:, :, 0, 0] = top
    stats = {"mean": in_nan(top * torch.rand(5)), "std": in_nan(top * (0.2 + torch.rand(5)))}
    tokens, *_ = check(backend, in_nan(images.to(raw)), parameters(images, 8, 16, dtype, rest=torch.float32), **stats)
    assert tokens.dtype == torch.float32


@pytest.mark.sanitize
@backends
@pytest.mark.parametrize("raw", [torch.uint16, torch.float32], ids=str)
def test_a_mean_and_std_for_each_plane(backend, raw):
    images = torch.randint(0, 65536, (3, 4, 8, 12))[:, :3]
    mean, std = (in_nan((3e4 * (0.2 + torch.rand(3, 3))).masked_fill(~KEEP, torch.nan)) for _ in range(2))
    check(
        backend, in_nan(images.to(raw)), parameters(images, 4, 16, torch.float32), mean=mean, std=std.T.contiguous().T
    )


@pytest.mark.parametrize("capacity", [0, 8])
def test_a_filter_of_the_callers(capacity):
    images = pixels(KEEP, 9, 12, torch.float32)
    arrays = layout.build_table(KEEP.numpy(), IDS.numpy(), torch.arange(3).numpy(), capacity)
    planes = layout.Planes(*(torch.from_numpy(array).to(DEVICE) for array in arrays))
    stats, seen = {"mean": in_nan(torch.rand(3, 3)), "std": in_nan(1 + torch.rand(3, 3))}, []

    def own(x, weight, bias, *rest):
        def project(kept, ids):
            seen.extend(ids.tolist())
            return F.conv2d(kept[:, None], weight[:, None], bias, stride=4).flatten(2).mT

        return embed_with(project, x, planes, *rest, **stats)

    inputs = [images, *parameters(images, 4, 16, torch.float32)]
    cotangent = [in_nan(torch.randn(len(planes.table) * 6 + 3, 16))]
    expected = passes(lambda x, *rest: patch_embed(x, planes, *rest, backend="torch", **stats), inputs, cotangent)
    with torch.backends.cudnn.flags(enabled=False):  # cuDNN would take TF32.
        torch.testing.assert_close(passes(own, inputs, cotangent), expected)
    assert seen == IDS[KEEP].tolist() + [0] * (len(planes.table) - 6)


@pytest.mark.sanitize
@backends
@pytest.mark.parametrize("form", ["channels last", "odd offset", "sliced", "transposed", "expanded"])
def test_strides(backend, form):
    images, cotangent = in_nan(torch.randn(3, 3, 8, 12)), None
    if form == "channels last":
        images = images.contiguous(memory_format=torch.channels_last)
    elif form == "odd offset":
        images = in_nan(images, 1)
    elif form == "sliced":
        images = images.new_full((3, 7, 17, 39), torch.nan)[:, 1::2, 1::2, 3::3].copy_(images)
    elif form == "transposed":
        images = images.mT.contiguous().mT
    else:
        images, cotangent = images[:1].expand_as(images), images.new_ones(()).expand(39, 16)
    check(
        backend,
        images,
        [x.transpose(0, -1).contiguous().transpose(0, -1) for x in parameters(images, 4, 16, torch.float32)],
        cotangent=cotangent,
    )


@settings(max_examples=12)
@given(
    size=st.sampled_from([1, 3, 5, 8, 20]),
    grid=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    spare=st.integers(0, 2),
    width=st.integers(1, 40),
    masks=st.lists(st.integers(1, 7), min_size=1, max_size=3),
    tables=st.sampled_from([(), (2,)]),
)
def test_drawn_shapes(size, grid, spare, width, masks, tables):
    keep = (torch.tensor(masks)[:, None] & torch.tensor([1, 2, 4])).bool()
    images = pixels(keep, grid[0] * size + spare % size, grid[1] * size + spare % size, torch.float16)
    for backend in BACKENDS:
        check(backend, images, parameters(images, size, width, torch.float16, tables), keep, IDS[: len(keep)])


@pytest.mark.sanitize
@backends
def test_an_empty_batch(backend):
    images = torch.empty(0, 3, 8, 8, device=DEVICE)
    planes = plan_planes(KEEP[:0], device=DEVICE)
    inputs = [images, *parameters(images, 4, 16, torch.float32)]
    tokens, *grads = passes(
        lambda x, *rest: patch_embed(x, planes, *rest, backend=backend), inputs, [images.view(0, 16)]
    )
    assert tokens.shape == (0, 16)
    assert [grad.shape for grad in grads] == [x.shape for x in inputs]
    assert not any(grad.any() for grad in grads)


@pytest.mark.sanitize
@backends
def test_padding_is_zero_and_takes_no_gradient(backend):
    images = pixels(KEEP, 8, 8, torch.float32)
    inputs, cotangent = [images, *parameters(images, 4, 16, torch.float32)], in_nan(torch.randn(35, 16))
    cotangent[27:] = torch.nan

    def run(capacity, rows):
        arrays = layout.build_table(KEEP.numpy(), IDS.numpy(), torch.arange(3).numpy(), capacity)
        planes = layout.Planes(*(in_nan(torch.from_numpy(array)) for array in arrays))
        assert planes.cu_seqlens(4).tolist() == [0, 9, 14, 27]
        return passes(lambda x, *rest: patch_embed(x, planes, *rest, backend=backend), inputs, [cotangent[:rows]])

    (tokens, *grads), expected = run(8, 35), run(0, 27)
    assert not tokens[27:].any()
    torch.testing.assert_close([tokens[:27], *grads], expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("column", [layout.IMAGE, layout.PLANE, layout.CHANNEL])
def test_an_unchecked_table_stays_in_bounds_and_shows(backend, column):
    images = pixels(KEEP, 8, 8, torch.float32)
    table = plan_planes(KEEP, IDS, device=DEVICE).table
    table[2, column] = 10**6  # The second image's only plane: token rows 10 to 13.
    args = Inputs(images, *parameters(images, 4, 16, torch.float32), table, None, None, 3, for_images=True)
    tokens = OP.backends[backend].forward(*args)
    assert tokens.isnan().any(1).nonzero()[:, 0].tolist() == [10, 11, 12, 13]
    assert all(grad.isfinite().all() for grad in OP.backends[backend].backward(torch.ones_like(tokens), *args))


def hide(images, keep, patches, size):
    """NaN in all but the chosen patches [K, V] of the kept planes."""
    rows, cols = images.shape[2] // size, images.shape[3] // size
    shown = torch.zeros(*keep.shape, rows * cols, dtype=torch.bool)
    shown[keep] = shown[keep].scatter(1, patches.long(), True)
    shown = shown.unflatten(2, (rows, cols)).repeat_interleave(size, 2).repeat_interleave(size, 3)
    shown = F.pad(shown, (0, images.shape[3] % size, 0, images.shape[2] % size))
    return in_nan(images.masked_fill(~shown.to(images.device), torch.nan))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("backend", "dtype", "kept", "extra"),
    [(backend, torch.float32, 7, 3) for backend in [*BACKENDS, "own filter"]]
    + [("triton", torch.bfloat16, 1, 1), ("triton", torch.float16, 20, 5), ("torch", torch.bfloat16, 20, 1)],
    ids=str,
)
def test_chosen_patches_after_extra_rows(backend, dtype, kept, extra):
    """They are those rows of the whole result, and the other patches are never read."""
    patches = torch.rand(6, 20).argsort(1)[:, :kept].int()
    images = hide(torch.randn(3, 3, 17, 22).to(dtype), KEEP, patches, 4)
    *weights, _ = parameters(images, 4, 24, dtype)
    arrays = layout.build_table(KEEP.numpy(), IDS.numpy(), torch.arange(3).numpy(), 7)  # One plane of padding.
    planes = layout.Planes(*(in_nan(torch.from_numpy(array)) for array in arrays))
    chosen = in_nan(F.pad(patches, (0, 0, 0, 1), value=10**6))
    stats = {"mean": in_nan(torch.rand(5)), "std": in_nan(1 + torch.rand(5))}

    def op(x, weight, bias, *rest):
        if backend != "own filter":
            return patch_embed(x, planes, weight, bias, *rest, patches=chosen, backend=backend, **stats)

        def project(strips, _):
            return F.unfold(strips[:, None], 4, stride=4).mT @ weight.flatten(1).T + bias

        return embed_with(project, x, planes, *rest, patches=chosen, patch_size=4, **stats)

    def plain(x, *rest):
        whole = formula(torch.where(x.isnan(), 0, x), KEEP, IDS, *rest[:-1], rest[-1][0], **stats)
        rows = []
        for image, own in zip(whole.split([41, 21, 61]), patches.split([2, 1, 3]), strict=True):
            rows += [rest[-1], image[(1 + own + 20 * torch.arange(len(own))[:, None]).flatten()]]
        return F.pad(torch.cat(rows), (0, 0, 0, kept))

    inputs = [images, *weights, in_nan(torch.randn(extra, 24).to(dtype))]
    assert_matches(op, plain, inputs, [in_nan(torch.randn(7 * kept + 3 * extra, 24))])
    assert planes.cu_seqlens(kept, extra)[-1] == 6 * kept + 3 * extra


@pytest.mark.sanitize
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("number", [-1, 4, 10**6])
def test_an_unchecked_patch_stays_in_bounds_and_shows(backend, number):
    images, patches = pixels(KEEP, 8, 8, torch.float32), in_nan(torch.full((6, 1), 3, dtype=torch.int32))
    patches[2] = number
    planes, weights = plan_planes(KEEP, IDS, device=DEVICE), parameters(images, 4, 16, torch.float32)
    args = Inputs(images, *weights, planes.table, None, None, 3, patches, for_images=True)
    tokens = OP.backends[backend].forward(*args)
    assert tokens.isnan().any(1).nonzero()[:, 0].tolist() == [4]
    grads = OP.backends[backend].backward(torch.ones_like(tokens), *args)
    assert all(grad.isfinite().all() for grad in grads)
    with pytest.raises(ValueError, match=f"patches has the number {number}; a plane has the patches 0 to 3"):
        patch_embed(images, planes, *weights, patches=patches, backend=backend)


def test_a_nan_stays_in_its_image():
    images = pixels(KEEP, 8, 8, torch.float32)
    images[1] = torch.nan
    tokens = patch_embed(
        images, plan_planes(KEEP, device=DEVICE), *parameters(images, 4, 16, torch.float32), backend="triton"
    )
    assert tokens.isnan().any(1).nonzero()[:, 0].tolist() == [10, 11, 12, 13]


def test_offsets_past_2_to_the_31():
    images = torch.randint(0, 256, (3, 3, 8, 8), dtype=torch.uint8, device=DEVICE)
    spread = torch.empty(2**32, dtype=torch.uint8, device=DEVICE).as_strided(images.shape, (2**30 + 16, 64, 2**27, 1))
    stats = {"mean": in_nan(torch.full((5,), 128.0)), "std": in_nan(torch.full((5,), 64.0))}
    check("triton", spread.copy_(images), parameters(images, 4, 16, torch.float32), **stats)


def test_the_same_bits_twice():
    keep = KEEP.repeat(1 if DEVICE.type == "cpu" else 100, 1)
    images = pixels(keep, 32, 32, torch.float16)
    planes, inputs = plan_planes(keep, device=DEVICE), [images, *parameters(images, 8, 32, torch.float16)]
    cotangent = in_nan(torch.randn(int(keep.sum()) * 16 + len(keep), 32))
    runs = [passes(lambda x, *rest: patch_embed(x, planes, *rest, backend="triton"), inputs, [cotangent]) for _ in "ab"]
    assert all(map(torch.equal, *runs))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("side", "size", "images"), [(224, 16, 20), (224, 8, 5), (224, 14, 5), (32, 8, 90), (96, 8, 30)]
)
def test_the_workloads_sizes(side, size, images):
    keep = KEEP.repeat(images, 1)
    x = pixels(keep, side, side, torch.float32)
    check("triton", x, parameters(x, size, 384, torch.bfloat16, rest=torch.float32), keep, IDS.repeat(images, 1))


@pytest.mark.gpu
def test_more_than_65535_planes_and_2_to_the_31_elements():
    images = torch.randn(70_000, 1, 40, 32, device=DEVICE, dtype=torch.bfloat16)
    weights, keep = parameters(images, 4, 384, torch.bfloat16), torch.ones(70_000, 1, dtype=torch.bool)
    cotangent = torch.zeros(70_000 * 81, 384, device=DEVICE, dtype=torch.bfloat16)
    assert cotangent.numel() > 2**31
    cotangent[-81:].normal_()
    planes = plan_planes(keep, device=DEVICE)
    tokens, d_images, *grads = passes(
        lambda x, *w: patch_embed(x, planes, *w, backend="triton"), [images, *weights], [cotangent]
    )
    alone = check("triton", images[-1:], weights, keep[:1], torch.zeros(1, 1, dtype=torch.long), cotangent[-81:])
    torch.testing.assert_close([tokens[-81:], d_images[-1:], *grads], alone)
