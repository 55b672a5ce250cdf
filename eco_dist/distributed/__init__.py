"""Worker groups in this process or on Ray: hardware detection, placement, start-up and restarts."""
