"""What an answer is, when it counts as fooled, and the losses for it. `task.py` is the interface."""
