"""The code that `gpugauge run` puts between a program and its Vulkan or OpenGL driver.

It runs inside the program, in a private Python that probe/graphics.c starts. It may not import numpy or
pyarrow, or start threads. It only writes records into a ring, which recording/graphics/ decodes.
"""
