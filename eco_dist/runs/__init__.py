"""The run directory: its layout, lock, record, event log, validation and migrations."""
