"""How a model writes its reasoning and tool calls: the format, its parser and its grammar."""
