"""Joins GPU work to its launch, scope, operator, stack and step, for live and imported traces alike."""
