"""Types that the packages share: settings, requests, events, batches, the Runner, errors."""
