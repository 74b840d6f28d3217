"""Servers and browsers that tests start on loopback."""
