"""Write the embedded sample from the four gzipped Fashion-MNIST files in a directory.

python3 datasets/make_sample.py /usr/share/datasets/fashion-mnist
"""

import gzip
import sys
from pathlib import Path

IMAGE_COUNTS = {"train": 8000, "t10k": 2000}
# The size in bytes of the header and of one item.
LAYOUTS = {"images-idx3": (16, 28 * 28), "labels-idx1": (8, 1)}


def main(source_directory: Path) -> None:
    for split, count in IMAGE_COUNTS.items():
        for kind, (header_bytes, item_bytes) in LAYOUTS.items():
            name = f"{split}-{kind}-ubyte.gz"
            contents = gzip.decompress((source_directory / name).read_bytes())
            end = header_bytes + count * item_bytes
            subset = contents[:4] + count.to_bytes(4, "big") + contents[8:end]
            target = Path(__file__).parent / "fashion-mnist-sample" / name
            target.write_bytes(gzip.compress(subset, mtime=0))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
