"""Gets from what the user named to a directory, its settings and a plan for its workers."""
