"""The scenarios of storms.py. Each yields figures, and its docstring is its heading."""
