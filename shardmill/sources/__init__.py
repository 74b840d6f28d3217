"""One reader for each kind of source. All meet the contract in `base`."""
