"""The replay store: append-only files, read back through the page cache. It knows only arrays."""
