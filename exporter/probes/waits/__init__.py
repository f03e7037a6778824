"""What the training thread waits for, as far as only its own process can tell."""
