"""What several formats need: finding and unpacking files, and reading text, CSV, JSON and SQLite."""
