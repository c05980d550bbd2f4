"""Edge programs: what a model computes on its edges, as one small typed formula. Start with `ir.py`."""
