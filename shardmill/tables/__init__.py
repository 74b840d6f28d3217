"""Look rows up in a spec's `tables`, so that each row sees only what was known before its own time."""
