"""The loop: admission, cancellation, delivery and replicas."""
