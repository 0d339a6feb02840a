"""Makes one worker out of several processes, one for each rank."""
