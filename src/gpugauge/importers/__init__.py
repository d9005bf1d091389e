"""A module for each outside format, over `plumbing/`. `formats.py` chooses one by a file's content."""
