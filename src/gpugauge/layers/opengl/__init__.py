"""The OpenGL layer, which libglvnd loads as a vendor that wraps the real one."""
