"""Running one script as several processes, under an MPI launcher."""

from functrace.core.axes import process_count, process_index
from functrace.distributed._job import initialize, is_initialized, shutdown

__all__ = ["initialize", "is_initialized", "process_count", "process_index", "shutdown"]
