"""What every test process sets before it imports PyTorch."""

import gc
import os

# Two files run at a time, so a thread that spins would take the core from the one that it waits for.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
gc.set_threshold(100_000)  # The libraries and Numba's compiler make millions of objects, and little garbage.
