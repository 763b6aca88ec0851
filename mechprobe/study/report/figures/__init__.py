"""The figures of a run. Each takes `run.tables`, and is public as `mp.figures.NAME`."""
