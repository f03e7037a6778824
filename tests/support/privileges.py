import os

import pytest

needs_root = pytest.mark.skipif(
    os.geteuid() != 0, reason="needs root to make namespaces, mount or change user"
)
