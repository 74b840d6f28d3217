"""From source cells to typed columns, rejected rows and splits."""
