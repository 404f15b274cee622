"""Reading and writing pictures for the examples."""

import numpy as np
from PIL import Image, ImageOps


def load(path=None):
    """A picture as RGB floats in [0, 1], of shape (height, width, 3). By default, an astronaut."""
    if path is None:
        from skimage import data

        return data.astronaut() / np.float32(255)
    with Image.open(path) as file:
        try:
            picture = ImageOps.exif_transpose(file)
        except OSError as error:
            raise OSError(f"{path}: {error}") from error
    if picture.mode.startswith(("I", "F")):  # Deep grey, which Pillow would clip to 8 bits.
        grey = np.asarray(picture, np.float32) / (1 if picture.mode == "F" else 65535)
        if not grey.mean() <= 1 or (file.format, picture.mode) == ("TIFF", "I"):  # Of 32 bits.
            raise OSError(
                f"{path}: expected floats from 0 to 1, or unsigned integers of 8 or 16 bits"
            )
        return np.dstack([grey.clip(0, 1)] * 3)
    white = Image.new("RGBA", picture.size, "white")
    flattened = Image.alpha_composite(white, picture.convert("RGBA"))
    return np.asarray(flattened.convert("RGB")) / np.float32(255)


def shrink(pixels, size):
    """A picture with at most `size` pixels a side."""
    channels = [Image.fromarray(channel) for channel in np.moveaxis(pixels, 2, 0)]
    for channel in channels:
        channel.thumbnail((size, size), Image.Resampling.BOX, reducing_gap=None)
    return np.dstack(channels)


def save(path, pixels):
    """Write floats in [0, 1], of shape (height, width, 3)."""
    Image.fromarray(np.rint(np.clip(pixels, 0, 1) * 255).astype(np.uint8)).save(path)


def psnr(a, b):
    """The peak signal-to-noise ratio between two pictures, in dB."""
    return -10 * np.log10(max(np.mean(np.square(a - b, dtype=np.float64)), 1e-12))
