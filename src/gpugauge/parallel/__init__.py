"""Spreads work over local cores or a Dask cluster."""
