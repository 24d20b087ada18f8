"""Make sample data for the README's commands, with no download.

python examples/make_samples.py [FOLDER]

photos/       Pieces of eight photographs, to calibrate on. Two come with scikit-learn (by
              danielbuechele and vultilion, CC BY 2.0), and six with scikit-image, whose manual
              credits them. A hundred different pictures of your own calibrate better.
cat.png       Another of scikit-image's, by Stefan van der Walt (CC0).
recordings/   Events of a simulated camera that circles before scikit-learn's handwritten digits
              (Alpaydin and Kaynak, 1998), in train/ and test/ with one subfolder a digit.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage
from sklearn.datasets import load_digits, load_sample_images

try:
    from skimage import data
except ImportError:
    sys.exit("The photographs come with scikit-image: pip install scikit-image")

PIECES_OF_A_PHOTO = 6
RECORDINGS_OF_A_DIGIT = {"train": range(60), "test": range(60, 70)}


def write_photos(folder: Path) -> None:
    photos = [*load_sample_images().images, data.astronaut(), data.coffee(), data.rocket()]
    photos += [data.stereo_motorcycle()[0], data.camera(), data.coins()]
    random = np.random.default_rng(0)
    folder.mkdir(parents=True)
    for number, photo in enumerate(photos):
        for piece in range(PIECES_OF_A_PHOTO):
            side = int(min(photo.shape[:2]) * random.uniform(0.4, 1))
            top, left = (random.integers(length - side + 1) for length in photo.shape[:2])
            cut = Image.fromarray(photo[top : top + side, left : left + side])
            cut.convert("RGB").save(folder / f"{number}-{piece}.jpg", quality=95)


def film(digit: np.ndarray) -> np.ndarray:
    """Rows of t, x, y and polarity, for each time that a pixel passes a level of brightness."""
    scene = np.pad(ndimage.zoom(digit / 16, 2, order=1), 2)
    angles = np.linspace(0, 2 * np.pi, 31)
    views = [ndimage.shift(scene, (1.5 * np.sin(a), 1.5 * np.cos(a)), order=1) for a in angles]
    changes = np.diff(np.round(3 * np.stack(views)), axis=0)
    view, y, x = changes.nonzero()
    return np.stack([10_000 * view, x, y, changes[view, y, x] > 0], axis=1)


def write_recordings(folder: Path) -> None:
    digits = load_digits()
    for part, numbers in RECORDINGS_OF_A_DIGIT.items():
        for label in range(10):
            (subfolder := folder / part / str(label)).mkdir(parents=True)
            for number, digit in enumerate(digits.images[digits.target == label][numbers]):
                path = subfolder / f"{number}.csv"
                np.savetxt(path, film(digit), "%d", ",", header="t_us,x,y,p", comments="")


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("folder", type=Path, nargs="?", default=Path("samples"))
folder = parser.parse_args().folder
if folder.exists():
    sys.exit(f"{folder} exists already; use it as it is, or name a new folder")
write_photos(folder / "photos")
Image.fromarray(data.chelsea()).save(folder / "cat.png")
write_recordings(folder / "recordings")
print(f"Wrote photos/, cat.png and recordings/ in {folder}")
