"""What wastes time, with evidence and a next step."""
