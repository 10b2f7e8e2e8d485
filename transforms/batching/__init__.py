"""`vmap`: the batching interpreter and its rules."""
