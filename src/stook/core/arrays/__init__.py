"""The kinds of arrays: how each is read, allocated and handed to a launch."""
