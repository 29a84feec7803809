"""How δ is found. `attack.py` is the interface, and `descent.py` the loop."""
