"""From a tape to passes over memory, for the sizes of one call."""
