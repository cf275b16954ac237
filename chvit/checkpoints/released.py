"""The checkpoints that the ChannelViT authors released, by name. They are kept in torch's hub folder."""

import http.client
import logging
from pathlib import Path
from typing import Any

import torch

from chvit.checkpoints import official
from chvit.errors import InputError
from chvit.files import atomic_write
from chvit.models.saving import Saveable
from chvit.names import SO2SAT_BANDS

log = logging.getLogger("chvit")

URL = "https://github.com/insitro/ChannelViT/releases/download/v1.0.0"

# The files name no channels. These are in the order in which the paper lists them (Table 1 and Appendix A.5).
_RGB = ("red", "green", "blue")
_FLUORESCENCE = ("AGP", "DNA", "ER", "Mito", "RNA")
_BRIGHTFIELD = ("HighZBF", "LowZBF", "Brightfield")
_SO2SAT = SO2SAT_BANDS["sen1"] + SO2SAT_BANDS["sen2"]

CHANNELS = {
    "imagenet_channelvit_small_p16_DINO": _RGB,
    "imagenet_channelvit_small_p16_with_hcs_supervised": _RGB,
    "cpjump_cellpaint_channelvit_small_p8_with_hcs_supervised": _FLUORESCENCE,
    "cpjump_cellpaint_bf_channelvit_small_p8_with_hcs_supervised": _FLUORESCENCE + _BRIGHTFIELD,
    "so2sat_channelvit_small_p8_with_hcs_random_split_supervised": _SO2SAT,
    "so2sat_channelvit_small_p8_with_hcs_hard_split_supervised": _SO2SAT,
    "camelyon_channelvit_small_p8_with_hcs_supervised": _RGB,
}
# All hold a position table for 224 px. These were trained on smaller images, with that table resampled.
_TRAINED_AT = {"so2sat": 32, "camelyon": 96}


def read(name: str, path: Path, overrides: dict[str, Any]) -> Saveable:
    log.warning(f"{name} is insitro's work, under a non-commercial licence (CC BY-NC); check that it covers your use.")
    try:
        stored = official.read_pickle(path)
    except InputError as error:
        raise InputError(f"{path} is damaged; delete it, and it will be downloaded again") from error
    # They were trained on GPUs, where the official code takes the stored table at the native size.
    known = {"channel_names": list(CHANNELS[name]), "resample_native": False}
    return official.from_state(stored, path, known | {"input_size": _TRAINED_AT.get(name.split("_")[0])} | overrides)


def fetch(name: str) -> Path:
    """The file, downloaded if it is not there yet. The official `torch.hub` entry points use the same place."""
    path, url = Path(torch.hub.get_dir()) / "checkpoints" / f"{name}.pth", f"{URL}/{name}.pth"
    if not path.is_file():
        log.info(f"Downloading {url}")
        try:
            with atomic_write(path) as draft:
                torch.hub.download_url_to_file(url, str(draft))
                official.read_pickle(draft)  # A download that was cut short must not stay in the cache.
        except (OSError, http.client.HTTPException, InputError) as error:
            why = "what came is no whole checkpoint" if isinstance(error, InputError) else error
            raise InputError(f"{url} cannot be downloaded ({why}); get it elsewhere and put it at {path}") from error
    return path
