"""The HTML page and the terminal's summary, from tables. Nothing here needs torch or the task store."""
