"""The people whom a model should recognise: one SQLite file, searched in memory."""
