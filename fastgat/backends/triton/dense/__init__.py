"""The tiled kernels for dense graphs.

A tile reads one word of the mask for each target, and is skipped if all are 0. Its products are `tl.dot`.
`dot_attention` and `aggregate` have no tiles: they list a mask's edges, for which the host waits.
"""
