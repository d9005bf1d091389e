"""Reads a capture by window, in the order of time, or with SQL."""
