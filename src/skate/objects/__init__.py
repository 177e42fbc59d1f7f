"""Values: their serialization, the shared memory that holds large ones, and who keeps them."""
