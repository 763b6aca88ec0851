"""Settings, data files and the bundled study."""
