"""DJL Serving's and LMI's schemas."""
