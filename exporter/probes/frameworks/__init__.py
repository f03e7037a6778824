"""All that we use of libraries other than torch. Nothing here imports one before the job has."""
