"""The sections on the speed and the memory of the data stages, of reading and of scoring."""
