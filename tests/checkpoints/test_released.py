"""The released checkpoints by name, on random files of their layouts. The real ones are never fetched."""

import functools
import http.server
import threading

import pytest
import torch

import chvit
from chvit.checkpoints import released
from chvit.training.supervised import train
from tests.data.plates import make_plate

LAYOUTS = {
    "imagenet_channelvit_small_p16_DINO": ("channelvit", 16, 3),
    "imagenet_channelvit_small_p16_with_hcs_supervised": ("hcs_channelvit", 16, 3),
    "cpjump_cellpaint_channelvit_small_p8_with_hcs_supervised": ("hcs_channelvit", 8, 5),
    "cpjump_cellpaint_bf_channelvit_small_p8_with_hcs_supervised": ("hcs_channelvit", 8, 8),
    "so2sat_channelvit_small_p8_with_hcs_random_split_supervised": ("hcs_channelvit", 8, 18),
    "so2sat_channelvit_small_p8_with_hcs_hard_split_supervised": ("hcs_channelvit", 8, 18),
    "camelyon_channelvit_small_p8_with_hcs_supervised": ("hcs_channelvit", 8, 3),
}
DINO = next(iter(LAYOUTS))


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    """An empty hub folder, and a folder that a local server offers in place of the release page."""
    cache, served = tmp_path / "torch/hub/checkpoints", tmp_path / "served"
    served.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(released, "URL", f"http://127.0.0.1:{server.server_port}")
        yield cache, served
        server.shutdown()


def write(folder, name):
    family, patch_size, channels = LAYOUTS[name]
    model = getattr(chvit, f"{family}_small")(patch_size, channels, img_size=[224], depth=1).eval()
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), folder / f"{name}.pth")
    return model


@pytest.mark.parametrize("name", LAYOUTS)
def test_offline_from_torchs_hub_folder(folders, caplog, name):
    source, model = write(folders[0], name), chvit.load(name)
    x = torch.randn(1, 2, 32, 32)
    assert model(x, channels=model.channel_names[-2:]).equal(source(x, channels=range(source.in_chans)[-2:]))
    assert (model.hcs, model.training) == (source.hcs, False)
    assert "non-commercial" in caplog.text


def test_it_is_downloaded_once(folders):
    cache, served = folders
    source = write(served, DINO)
    assert chvit.load(DINO).channel_names == ["red", "green", "blue"]
    (served / f"{DINO}.pth").unlink()
    model = chvit.load(DINO, channel_names=["R", "G", "B"], hcs="balanced")
    assert model.pos_embed.equal(source.pos_embed) and (model.channel_names, model.hcs) == (["R", "G", "B"], "balanced")
    assert [file.name for file in cache.iterdir()] == [f"{DINO}.pth"]


def test_failures_say_what_to_do(folders):
    cache, served = folders
    with pytest.raises(chvit.InputError, match=f"404.*put it at {cache / DINO}.pth"):
        chvit.load(DINO)
    (served / f"{DINO}.pth").write_text("<html>Sign in to this network</html>")
    with pytest.raises(chvit.InputError, match="no whole checkpoint"):
        chvit.load(DINO)
    assert not list(cache.iterdir())
    (cache / f"{DINO}.pth").write_bytes(b"PK")
    with pytest.raises(chvit.InputError, match="delete it"):
        chvit.load(DINO)
    with pytest.raises(chvit.InputError, match=f"is it {DINO}"):
        chvit.load(DINO.lower())


def test_init_by_name(tmp_path, folders):
    name = "cpjump_cellpaint_channelvit_small_p8_with_hcs_supervised"
    source, (_, manifest) = write(folders[0], name), make_plate(tmp_path, 10)
    model = train(manifest, tmp_path / "run", init=name, epochs=1, lr=0, min_lr=0, workers=0)
    assert model.channel_names == ["DNA", "ER", "Mito"]
    assert model.backbone.patch_embed.embeddings().equal(source.patch_embed.embeddings()[1:4])
