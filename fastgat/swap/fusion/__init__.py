"""From the description of a weighted sum over pairs to one fused call."""
