"""What table tasks and protocols both call: embedding, ranking and transcribing."""
