"""Data files and DataFrames as validated tables."""
