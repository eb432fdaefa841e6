"""The CPU runtime: compiler, native call entry and thread pool."""
