"""What importers share and no format owns: finding and unpacking files, and reading CSV and JSON."""
