"""The inputs of `test_vectors.py`, and the program that records what the publishers' libraries make of them.

Run it in an environment that has sentence-transformers and timm, from the repository's root:

    python -m tests.shardmill.encoders.record_reference
"""

import io
import json
from importlib import metadata
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from tests.support.data.samples import encoded, picture

REFERENCE = Path(__file__).with_name("reference.json")
KEPT = 12  # numbers of each vector
TEXT_MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "distilbert/distilbert-base-uncased",
]
IMAGE_MODELS = {"timm/resnet18.a1_in1k": [224, 224, 3], "timm/resnet50.a1_in1k": [64, 96, 3]}
TEXTS = [
    "Where is my parcel? It's 3 days late!",
    "",
    "Crème brûlée, İstanbul, ΟΔΟΣ, 東京で 서울 ❤️👍🏽",
    "a\0b\x07c\u200bd\r\ne\u00a0f [SEP] <pad> <s> " + "x" * 101,
    " ".join(f"word{number}" for number in range(400)),
]


def _rings(height, width):
    down, across = np.ogrid[:height, :width]
    waves = np.hypot(down - height / 3, across - width / 4)[..., None] / [3, 7, 13]
    return Image.fromarray((127 + 120 * np.sin(waves)).astype(np.uint8))


def images():
    turned = Image.Exif()
    turned[0x0112] = 6
    return [
        encoded(_rings(301, 500)),
        encoded(_rings(700, 410), "JPEG", exif=turned),
        encoded(picture(20, 30).convert("L")),
    ]


def summary(vectors):
    """Return a few numbers for each vector, of which each depends on all of the vector."""
    mixing = np.cos(np.outer(np.arange(vectors.shape[1]) ** 2, np.arange(1, KEPT + 1)))
    return vectors @ mixing


def record():
    import timm
    import torch
    from sentence_transformers import SentenceTransformer

    vectors = {name: SentenceTransformer(name, device="cpu").encode(TEXTS) for name in TEXT_MODELS}
    for name, (height, width, _) in IMAGE_MODELS.items():
        model = timm.create_model(f"hf_hub:{name}", pretrained=True, num_classes=0).eval()
        config = timm.data.resolve_model_data_config(model) | {"input_size": (3, height, width)}
        transform = timm.data.create_transform(**config, is_training=False)
        upright = (ImageOps.exif_transpose(Image.open(io.BytesIO(each))).convert("RGB") for each in images())
        vectors[name] = model(torch.stack(list(map(transform, upright)))).detach().numpy()
    versions = {name: metadata.version(name) for name in ("sentence-transformers", "timm")}
    entries = {"made with": versions} | {
        name: summary(each).round(4).tolist() for name, each in vectors.items()
    }
    lines = (f" {json.dumps(name)}: {json.dumps(each)}" for name, each in entries.items())
    REFERENCE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()
