"""Transcribing: the task, its two kinds of model, and OpenAI's route."""
