"""Bounds on uploaded content, set above what users bring. The manual lists them."""

from uapforge.errors import LimitError

FILES = 2_000_000
FOLDERS_DEEP = 32
PIXELS_AN_IMAGE = 120_000_000
BYTES_AN_IMAGE = 512 * 2**20
LABEL_TABLE_BYTES = 256 * 2**20
TABLE_COLUMNS = 2000
PERTURBATION_BYTES = 256 * 2**20
INPUT_SIDE = 4096
SWEEP_JOBS = 1000


def unpacked_bytes(packed: int) -> int:
    """How far an archive may expand. Images barely compress, so only a bomb passes 50 times its size."""
    return max(2**30, 50 * packed)


def check_image_count(count: int) -> None:
    if count > FILES:
        raise LimitError(f"a dataset may hold {FILES:,} images; send a sample of them")
