"""The frames that a worker and its frontend exchange, and the socket that carries them."""
