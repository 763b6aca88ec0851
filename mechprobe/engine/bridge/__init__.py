"""Access to the internals of TransformerLens and transformers models."""
