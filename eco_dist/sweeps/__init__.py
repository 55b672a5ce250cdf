"""Sweeps: expanding a sweep file into runs, and scheduling them in parallel with a cache of shared artifacts."""
