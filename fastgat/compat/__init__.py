"""Drop-in replacements for the graph attention layers of other libraries, one module for each library."""
