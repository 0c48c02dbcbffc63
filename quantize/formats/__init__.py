"""The checkpoint formats. Each has a folder, in which it describes, reads and, if it is an export, writes itself."""
