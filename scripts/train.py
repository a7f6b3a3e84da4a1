"""`hf-nullspace train` as a file, for `accelerate launch scripts/train.py RECIPE [--KEY VALUE ...]`."""

import sys

from hf_nullspace.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["train", *sys.argv[1:]]))
