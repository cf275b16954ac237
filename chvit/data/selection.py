"""`--channels` before there is a model: its ranges run over the channels of the manifest itself."""

from chvit.data.channels import ChannelMatcher
from chvit.data.config import ReadConfig
from chvit.data.images.axes import ReadOptions
from chvit.data.images.reading import read_image
from chvit.data.tables.manifest import Manifest
from chvit.names import expand_ranges, may_be_range


def wanted_channels(manifest: Manifest, config: ReadConfig, options: ReadOptions) -> list[str] | None:
    """With a `path` column, the first row's file gives the order."""
    if config.channels is None or not any(map(may_be_range, config.channels)):
        return config.channels
    if not (names := manifest.channels):
        row, matcher = next(iter(manifest)), ChannelMatcher(plane_names=config.channel_names, rename=config.rename)
        with manifest.blame(row.number, row.line):
            matcher.match(row.files, [read_image(row.files[0].source, matcher.options_for(row.files[0], options))[0]])
        names = matcher.channels
    return list(dict.fromkeys(map(str, expand_ranges(config.channels, names))))
