"""Job membership as a pure state machine, with its sockets and DNS apart from it."""
