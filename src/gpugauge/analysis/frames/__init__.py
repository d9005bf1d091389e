"""Frames and steps: their times and their stutters."""
