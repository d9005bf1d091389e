"""Jobs of many ranks: collectives and stragglers."""
