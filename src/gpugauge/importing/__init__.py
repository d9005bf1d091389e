"""Turns the paths that a user gives into one capture."""
