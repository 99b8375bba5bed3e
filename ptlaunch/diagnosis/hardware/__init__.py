"""What is wrong with a node's GPUs, fabric or memory."""
