"""The capture folder: how it is laid out, written, read and put in place."""
