"""The indexing family: every spelling lowers to one gather or one scatter."""
