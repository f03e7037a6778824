"""Code that runs inside the trainer. It imports only torch and the standard library."""
