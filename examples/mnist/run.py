"""Usage: python run.py [FOLDER], where FOLDER holds the four IDX files. Without it, Keras downloads."""

import os
import sys
from pathlib import Path

import shardmill


def idx_arrays(folder: Path) -> list[dict[str, str]]:
    """The files may be gzipped or not, and some copies have a dot before `idx`."""

    def find(stem: str) -> str:
        found = sorted(path for path in folder.glob(f"{stem}[-.]idx*") if path.is_file())
        return str(found[0]) if found else sys.exit(f"{folder} has no IDX file named {stem}-idx….\n{__doc__}")

    return [{"image": find(f"{part}-images"), "label": find(f"{part}-labels")} for part in ("train", "t10k")]


def keras_arrays() -> list[dict[str, str]]:
    import keras

    keras.datasets.mnist.load_data()  # leaves mnist.npz in Keras's cache
    archive = Path(os.environ.get("KERAS_HOME", "~/.keras")).expanduser().absolute() / "datasets/mnist.npz"
    return [{"image": f"{archive}:x_{part}", "label": f"{archive}:y_{part}"} for part in ("train", "test")]


def overrides(arguments: list[str]) -> dict[str, dict[str, str]]:
    if len(arguments) > 1:
        sys.exit(__doc__)
    train, test = idx_arrays(Path(arguments[0]).absolute()) if arguments else keras_arrays()
    return {"sources.0.arrays": train, "sources.1.arrays": test}


if __name__ == "__main__":
    try:
        shardmill.run(Path(__file__).with_name("pipeline.yaml"), overrides=overrides(sys.argv[1:]))
    except shardmill.ShardmillError:
        sys.exit(1)  # the run has said why
