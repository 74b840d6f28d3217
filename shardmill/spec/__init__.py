"""The spec file: its keys and how it is loaded."""
