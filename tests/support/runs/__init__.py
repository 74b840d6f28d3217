"""Ways to run a spec, from the real command to stages with canned jobs."""
