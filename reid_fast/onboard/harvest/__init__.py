"""Footage to a data set of unlinked tracks. formats/harvest.py describes the folder."""
