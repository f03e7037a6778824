"""Opening an incident, gathering its evidence, recording it and acting on it."""
