"""What JAX tells libraries of the job that this process belongs to."""

from functrace.core.axes import process_count, process_index
from functrace.distributed._job import shared_store


class _JobState:
    service = coordinator_address = preemption_sync_manager = None  # MPI connects our processes
    client = property(lambda self: shared_store())
    process_id = property(lambda self: process_index())
    num_processes = property(lambda self: process_count())


global_state = _JobState()
