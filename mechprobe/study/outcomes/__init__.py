"""What is measured after a context and a question."""
