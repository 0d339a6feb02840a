from djl_python.huggingface import HuggingFaceService
from djl_python.test_model import extract_output_as_string

service = HuggingFaceService()


def handle(inputs):
    if not service.initialized:
        service.initialize(inputs.get_properties())
    if inputs.is_empty():
        return None
    output = service.inference(inputs).add_property("x-vocabulary", len(service.tokenizer))
    if inputs.get_property("x-shout"):
        output.content.values[0] = extract_output_as_string(output).upper()
    return output
