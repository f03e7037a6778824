"""The Python that `make trainers` sets up, with DeepSpeed and Ray."""

from tests.support.servers import TOOLS

FOLDER = TOOLS / "trainers"
PYTHON = str(FOLDER / "bin" / "python")
