"""Tasks, the directory that stores them, and the workers that compute them. Nothing here knows of personas."""
