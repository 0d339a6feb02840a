"""What a loaded worker does with its requests: generate, run a task, or call a handler."""
