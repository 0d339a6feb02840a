"""Workers that the frontend does not start itself: standalone, or on a Ray cluster."""
