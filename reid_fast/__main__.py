"""`python -m reid_fast`."""

from reid_fast.cli import main

main()
