"""Pure functions of numpy and Arrow columns."""
