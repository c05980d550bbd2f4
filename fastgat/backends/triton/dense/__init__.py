"""The tiled kernels for dense graphs."""
