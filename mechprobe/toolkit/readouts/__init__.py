"""What to measure in a pass."""
