"""Reads the environment variables of DJL's containers as settings."""

import os
from collections.abc import Iterator, Mapping

from headrace.contracts.settings import Setting
from headrace.sources.model_dir import DJL_ENGINES, JVM_ENGINES

# Lowest precedence first.
_FALLBACKS = {
    "HF_MODEL_QUANTIZE": "option.quantize",
    "HF_MODEL_TRUST_REMOTE_CODE": "option.trust_remote_code",
    "SM_NUM_GPUS": "option.tensor_parallel_degree",
    "MAX_CONCURRENT_REQUESTS": "job_queue_size",
    "MAX_BATCH_SIZE": "option.max_rolling_batch_size",
    "MAX_BATCH_PREFILL_TOKENS": "option.max_rolling_batch_prefill_tokens",
    "MAX_TOTAL_TOKENS": "option.max_model_len",
    "PYTHON_EXECUTABLE": "option.pythonExecutable",
    "TENSOR_PARALLEL_DEGREE": "option.tensor_parallel_degree",
    "PIPELINE_PARALLEL_DEGREE": "option.pipeline_parallel_degree",
    "PREDICT_TIMEOUT": "option.predict_timeout",
    "MODEL_LOADING_TIMEOUT": "option.model_loading_timeout",
    "DJL_ENTRY_POINT": "option.entryPoint",
}
_SAGEMAKER_KEYS = [
    ("SAGEMAKER_NUM_MODEL_WORKERS", "minWorkers"),
    ("SAGEMAKER_NUM_MODEL_WORKERS", "maxWorkers"),
    ("SAGEMAKER_STARTUP_TIMEOUT", "option.model_loading_timeout"),
    ("SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS", "option.predict_timeout"),
    ("SAGEMAKER_MAX_REQUEST_SIZE", "max_request_size"),
    ("SAGEMAKER_MULTI_MODEL", "allow_remote_management"),
]


def serving_variables() -> list[Setting]:
    """`SERVING_*`, which may be for the server or for every model."""
    return list(_prefixed("SERVING_", ""))


def fallback_variables() -> list[Setting]:
    return _named(_FALLBACKS)


def option_variables() -> list[Setting]:
    """`OPTION_ENGINE` is DJL's `engine` if it names one of DJL's engines."""
    options = [*_prefixed("ARGS_", ""), *_prefixed("OPTION_", "option.")]
    is_djl_engine = os.environ.get("OPTION_ENGINE", "").strip().lower() in (*DJL_ENGINES, *JVM_ENGINES)
    return [
        Setting("engine", option.value, option.source) if option.key == "option.engine" and is_djl_engine else option
        for option in options
    ]


def sagemaker_variables() -> list[Setting]:
    """SageMaker's variables take precedence over the files."""
    settings = [setting for name, key in _SAGEMAKER_KEYS for setting in _named({name: key})]
    if megabytes := os.environ.get("SAGEMAKER_MAX_PAYLOAD_IN_MB", "").strip().lstrip("0"):
        size = str(min(int(megabytes), 950) << 20) if megabytes.isdecimal() else megabytes
        settings.insert(0, Setting("max_request_size", size, "SAGEMAKER_MAX_PAYLOAD_IN_MB"))
    return settings


def hub_variables() -> list[Setting]:
    """For the model that `HF_MODEL_ID` names."""
    return _named({"HF_TASK": "option.task", "HF_REVISION": "option.revision", "HF_MODEL_REVISION": "option.revision"})


def _named(keys: Mapping[str, str]) -> list[Setting]:
    return [Setting(key, os.environ[name], name) for name, key in keys.items() if os.environ.get(name, "").strip()]


def _prefixed(prefix: str, key_prefix: str) -> Iterator[Setting]:
    for name, value in sorted(os.environ.items()):
        if name.startswith(prefix) and value.strip():
            rest = name.removeprefix(prefix)
            yield Setting(key_prefix + (rest.lower() if rest.isupper() else rest), value, name)
