"""A reader for each form that images and labels come in. `sources.py` chooses among them."""
