"""What runs in every driver and worker: owning objects, submitting calls, executing them."""
