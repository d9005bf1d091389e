"""The side of the graphics layers that runs in gpugauge's own process: starting them, and decoding."""
