"""What the OpenGL, Vulkan and WebGPU back ends share."""
