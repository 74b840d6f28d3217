"""The data that the sections run on."""
