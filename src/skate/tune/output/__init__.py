"""What an experiment shows of itself: trials' files, progress, the dashboard, and callbacks."""
