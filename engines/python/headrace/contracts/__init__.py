"""What the layers share: settings, requests, events, batches, the Runner, errors."""
