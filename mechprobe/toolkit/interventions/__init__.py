"""Steering and patching, and sweeps of them."""
