"""Loading a model, and telling one from another."""
