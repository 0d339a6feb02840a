from djl_python import Output


def handle(inputs):
    if inputs.is_empty():
        return None
    output = Output().add_property("x-size", inputs.get_batch_size())
    for number, item in reversed(list(enumerate(inputs.get_batches()))):
        text = item.get_as_string()
        if text == "by key":
            output.add(text.upper(), inputs.get_content().key_at(number))
        elif text != "skip":
            output.add(f"{text.upper()} {item.get_property('x-own')}", batch_index=number)
    return output
