"""Hub ids, folders, logged models, conversions and adapters, each opened as a checkpoint folder."""
