"""Where the training thread's time goes, and how long each step waits for other ranks."""
