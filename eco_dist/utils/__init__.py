"""Files, checksums, seeds, progress, signals and plug-in loading."""
