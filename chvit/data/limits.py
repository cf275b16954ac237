"""Sizes past which input is refused, from a file's header and before any pixel is decoded."""

from chvit.errors import InputError

MAX_PIXELS = 2**29  # of one plane: about 23,000 x 23,000, four Sentinel-2 tiles
MAX_VALUES = 2**32  # of one file, over all its channels, slices and time points
MAX_PLANES = 2**20  # that one header describes
MAX_CHANNELS = 1024  # hyperspectral sensors have a few hundred
MAX_TOKENS = 2**17  # of one image; the paper's largest has 6,273
MAX_MASK_CLASSES = 200  # more values than this number the objects rather than name their classes


def check_image_size(channels: int, height: int, width: int, values: int) -> None:
    """Refuse an image that is empty or past a limit. `values` counts every number in the file."""
    if values == 0:
        raise InputError(f"it is empty ({channels} x {height} x {width})")
    if height * width > MAX_PIXELS:
        raise InputError(f"it has {height:,} x {width:,} pixels, past the limit of {MAX_PIXELS:,}; cut it into tiles")
    if channels > MAX_CHANNELS:
        raise InputError(f"it has {channels:,} channels, past the limit of {MAX_CHANNELS:,}; check --channel-axis")
    if values > MAX_VALUES:
        raise InputError(f"it holds {values:,} values, past the limit of {MAX_VALUES:,}; cut it into tiles")


def check_planes(planes: int) -> None:
    if planes > MAX_PLANES:
        raise InputError(
            f"its header describes {planes:,} planes, past the limit of {MAX_PLANES:,}; export it in parts"
        )


def check_tokens(channels: int, img_size: int, patch_size: int) -> None:
    """Refuse a model whose sequence would be past the limit."""
    tokens = 1 + channels * (img_size // patch_size) ** 2
    if tokens > MAX_TOKENS:
        raise InputError(
            f"{channels} channel(s) of {img_size} px in patches of {patch_size} make {tokens:,} tokens per image, past "
            f"the limit of {MAX_TOKENS:,}; raise --patch-size, lower --img-size or choose fewer --channels"
        )
