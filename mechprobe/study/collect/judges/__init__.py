"""Scoring sampled answers: by a pattern, a function, a local model or a served one."""
