"""The three ways to run a job on a prefix tree: packed, cached and plain."""
