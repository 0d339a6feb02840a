"""What models are made of. A layer declares its weights and its cache, and has one forward pass for all devices."""
