"""Build a bundle from a run: the same as `reid-fast build`."""

from reid_fast.cli import main

if __name__ == "__main__":
    main("build")
