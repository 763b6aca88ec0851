"""From measurements to claims and tables. Nothing here needs torch or the task store."""
