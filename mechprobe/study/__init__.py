"""The experiment of docs/method.md: config, draws, tasks, measurements, claims and tables, report."""
