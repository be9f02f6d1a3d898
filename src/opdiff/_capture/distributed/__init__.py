"""Recording in a job of several ranks. Nothing here waits for a rank, or sends it anything."""
