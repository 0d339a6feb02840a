"""DJL's rolling-batch protocol: a letter for each request in each call, and none until two are there."""

from djl_python import Output

live = []
state = {"is_going": False}


def handle(inputs):
    if inputs.is_empty():
        return None
    live.extend(list(item.get_as_string()) for item in inputs.get_batches()[len(live) :])
    state["is_going"] |= len(live) > 1
    output = Output()
    for number, letters in enumerate(live):
        letter = letters.pop(0).upper() if state["is_going"] else ""
        output.add(Output.binary_encode({"data": letter, "last": not letters}), "data", number)
        output.add_property(f"batch_{number}_Content-Type", "text/plain")
    live[:] = filter(None, live)
    return output
