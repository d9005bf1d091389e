"""What one pass over a group's work counts. Findings and summaries are made from it."""
