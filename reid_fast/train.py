"""`python -m reid_fast.train`."""

from reid_fast.cli import main

if __name__ == "__main__":
    main("train")
