"""What JAX tells libraries of the job that this process belongs to."""

from functrace.core.axes import process_count, process_index


class _JobState:
    # MPI connects our processes, so there is no coordination service with a store of keys.
    client = service = coordinator_address = preemption_sync_manager = None
    process_id = property(lambda self: process_index())
    num_processes = property(lambda self: process_count())


global_state = _JobState()
