"""The sections on a model's error."""
