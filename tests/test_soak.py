from soak import soak


def test_a_short_soak(tiny_dir):
    counts, history = soak(tiny_dir, num_requests=1200, seconds_between_faults=4, num_kinds=60)
    assert [each for each in counts if each.startswith("FAULT")] == [], history
    assert all(counts[each] for each in ("equal", "malformed", "hung up", "costly", "SIGKILL", "reloads")), counts
