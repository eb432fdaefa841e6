"""Where compiled code runs, and the pools and caches that make running it again cheap."""
