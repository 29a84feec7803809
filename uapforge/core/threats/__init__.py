"""What the attacker may change in an image. `threat.py` is the interface."""
