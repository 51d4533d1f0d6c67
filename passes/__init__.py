"""The built-in passes, each in a file or a small folder. Installed as `shrink.passes`."""
