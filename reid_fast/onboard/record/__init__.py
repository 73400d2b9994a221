"""A flight's tracks, kept on the disk: writing them, searching them, and a page on which to review them."""
