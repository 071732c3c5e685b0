"""Makes thumbnails: sshmr run examples/thumbnails.py --format path --upload 'photos/*' -o small"""

# /// script
# dependencies = ["pillow"]
# ///

import os

from PIL import Image, ImageOps

import sshmr


def shrink(name, path):
    name = os.path.basename(name)
    with Image.open(path) as photo:
        small = ImageOps.exif_transpose(photo).convert("RGB")
    small.thumbnail((128, 128))
    small.save(os.path.join(os.environ["SSHMR_OUTPUT_DIR"], f"{name}.jpg"))
    yield name, small.size


steps = [sshmr.Step(mapper=shrink, reducers=0)]
