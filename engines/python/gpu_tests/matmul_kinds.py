"""The ways in which a matrix can be stored on the GPU, as `Trials.matmul` takes them."""

import torch


def matmul_kinds(num_experts, num_outputs, num_inputs, dtype):
    def per(count, kind):
        return (num_experts, num_outputs, num_inputs // count), kind

    nibbles, by_output = per(2, torch.uint8), ((num_experts, num_outputs), torch.float32)
    kinds = [
        (per(1, torch.int8), by_output),
        (nibbles, per(32, torch.float16), per(32, torch.uint8)),  # Zero points.
        (nibbles, per(16, torch.float32)),  # NVFP4
        (nibbles, per(32, torch.float32), per(32, torch.float32)),  # Minimums, as in Q4_K.
        (per(1, torch.int8), per(16, torch.float32), per(16, torch.float32)),
        (per(1, torch.uint8), per(32, torch.float32)),  # FP8
        (per(1, dtype),),
    ]
    return [(num_inputs, *kind) for kind in kinds]
