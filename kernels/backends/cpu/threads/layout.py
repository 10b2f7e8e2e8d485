"""Where the runtime keeps its state, in 64-bit words. Python, Numba and kernels share these."""

# The pool. What threads contend for has a cache line to itself.
BUSY, FUNCTION, ARGUMENTS, TASKS, SHARERS = range(5)
FINISHED = 16
THREADS, YIELD, ACQUIRE, RELEASE, THREAD_NAME, SAVE, RESTORE, CHECK_SIGNALS = range(32, 40)
# The board on which processes lend their cores: its address and length, this one's place there, and
# the most threads that it may have.
BOARD, LENDERS, OWN_PLACE, MOST_THREADS = range(40, 44)
FIRST_SEAT, SEAT = 48, 16

# A thread's seat in the pool.
SHARES_LEFT, ASLEEP, LOCK = 0, 8, 9

# The context of one call of a compiled program.
STOPPED, CALLER, THREAD_STATE, CONTEXT_SIZE = 0, 1, 2, 11

# In a worker's seat, and for the caller in its context: the address of that thread's own memory.
WORKSPACE, WORKSPACE_BYTES = 10, 1 << 20
