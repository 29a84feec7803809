"""Devices, precision and all that is only for speed, with every private torch API. Start at `fast_network.py`."""
