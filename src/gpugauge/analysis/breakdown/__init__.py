"""How a group's GPU time divides by device, queue, process, name, scope, stack and cause of idleness."""
