"""Write vocabularies as a transform's assets, without TensorFlow, so that a fork can do it."""

import gzip
from collections.abc import Sequence
from pathlib import Path

from shardmill.dataset.records import frame_all
from shardmill.features.fitted import read_vocabulary
from shardmill.storage.files import StorePath

_TOKENS_AT_ONCE = 2**16


def write_asset(analyzed: StorePath, asset: tuple[Path, Sequence[str]]) -> None:
    """Write some features' tokens to a path, in tf.Transform's `tfrecord_gzip`. Its text would lose some."""
    path, features = asset
    with gzip.open(path, "wb", compresslevel=1) as file:
        for tokens in (read_vocabulary(analyzed, name) for name in features):
            for start in range(0, len(tokens), _TOKENS_AT_ONCE):
                file.write(frame_all(tokens.slice(start, _TOKENS_AT_ONCE)).data)
