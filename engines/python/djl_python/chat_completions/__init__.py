"""For a `parse_input` that renders chats itself."""
