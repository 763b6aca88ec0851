"""Recipes: how a draw becomes the contexts that the reader gets. Nothing here runs a model."""
