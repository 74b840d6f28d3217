"""Small image files of every kind, and texts with the words that they split into."""

import io

import numpy as np
from PIL import Image


def picture(height=12, width=16, blue=40):
    """No turn or mirror leaves it the same."""
    down, across = np.meshgrid(np.linspace(0, 255, height), np.linspace(0, 255, width), indexing="ij")
    return Image.fromarray(np.dstack([down, across, np.full_like(down, blue)]).astype(np.uint8))


def encoded(image, format="PNG", **options):
    content = io.BytesIO()
    image.save(content, format, **options)
    return content.getvalue()


def translucent():
    image = picture()
    image.putalpha(picture().getchannel("G").point(lambda value: max(value, 1)))
    return image


FRAMES = {"save_all": True, "append_images": [picture(blue=250)]}
FILES = {
    "jpeg": encoded(picture(), "JPEG"),
    "grey jpeg": encoded(picture().convert("L"), "JPEG"),
    "cmyk jpeg": encoded(picture().convert("CMYK"), "JPEG"),
    "progressive jpeg": encoded(picture(), "JPEG", progressive=True),
    "large jpeg": encoded(picture(600, 400), "JPEG"),
    "png": encoded(picture()),
    "small png": encoded(picture(5, 3)),
    "rgba png": encoded(translucent()),
    "grey and alpha png": encoded(translucent().convert("LA")),
    "palette png": encoded(picture().quantize(16)),
    "transparent palette png": encoded(picture().quantize(16), transparency=3),
    "one-bit png": encoded(picture().convert("1")),
    "animated png": encoded(picture(), **FRAMES),
    "gif": encoded(picture(), "GIF"),
    "animated gif": encoded(picture(), "GIF", **FRAMES),
    "webp": encoded(picture(), "WEBP"),
    "rgba webp": encoded(translucent(), "WEBP", lossless=True),
}


WORDS = {
    "Don't  PANIC!\r\n42x": ["don", "t", "panic", "42x"],
    "ΟΔΟΣ οδος Σ": ["οδοσ", "οδοσ", "σ"],
    "İSTANBUL Straße ẞ ǅ": ["istanbul", "straße", "ß", "ǆ"],
    "cafe\u0301 हिन्दी": ["cafe\u0301", "हिन्दी"],
    "東京でgo❤\ufe0f👍": ["東", "京", "で", "go", "❤", "👍"],
    "\ufeffa\u00a0b\0c\u2028d": ["a", "b", "c", "d"],
    " ... ": [],
    "": [],
}
