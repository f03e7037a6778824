"""Code that watches the ranks from outside. It never imports torch."""

import logging

# The root of a hierarchy of its own: inside a rank, the job's handlers and levels are not ours.
log = logging.RootLogger(logging.WARNING)
log.manager = logging.Manager(log)
log.addHandler(logging.NullHandler())  # until `log_file.start`
