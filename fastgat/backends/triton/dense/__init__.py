"""The tiled kernels for dense graphs.

A tile reads one word of the mask for each target, and is skipped if all are 0. Its products are `tl.dot`.
`aggregate` and `edge_attr` have no tiles: listing.py makes rows of a mask for the sparse kernels.

The dot product runs here, and not on torch's fused attention. That takes neither our dropout nor a mask as
bits, and its backward adds with atomics, so its gradients would differ from run to run.
"""
