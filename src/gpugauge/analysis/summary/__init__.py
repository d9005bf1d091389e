"""Where a capture's GPU time went."""
