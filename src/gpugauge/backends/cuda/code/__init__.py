"""A kernel's machine code: its instructions, their source lines, and what happened at each."""
