"""The HTML page that each run writes."""
