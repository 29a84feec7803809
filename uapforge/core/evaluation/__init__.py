"""What makes a rate trustworthy: the split, preflight, scoring, controls and diagnostics."""
