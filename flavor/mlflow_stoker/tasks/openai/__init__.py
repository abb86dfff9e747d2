"""The `llm/v1` tasks, whose rows are requests in OpenAI's shape."""
