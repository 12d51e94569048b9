"""Import settings for commands and their workers. A program that imports groupfit keeps its own."""

import gc
import sys

# The packages in which deferral saves time. It can break others: pyarrow.compute looks names up in its globals().
LAZY_PACKAGES = {"groupfit", "numpy", "polars", "scipy"}


def reduce_startup_time() -> None:
    """Defer each later module-level import in LAZY_PACKAGES until its name is used, and collect garbage less often."""
    gc.set_threshold(200_000)  # imports create many objects and little garbage
    sys.set_lazy_imports_filter(lambda importer, *_: str(importer).partition(".")[0] in LAZY_PACKAGES)
    sys.set_lazy_imports("all")
