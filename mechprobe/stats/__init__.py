"""Statistics: arrays in, no model."""
