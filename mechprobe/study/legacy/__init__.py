"""All that knows the run formats 1 and 2. Such a run opens whole and is never written to, except for its report."""
