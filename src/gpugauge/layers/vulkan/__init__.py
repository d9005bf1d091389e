"""The Vulkan layer."""
