"""What a rank leaves on its board about its own end."""
