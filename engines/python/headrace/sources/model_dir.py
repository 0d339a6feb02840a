"""Opens what the user named as a model: its directory, and its settings in order of precedence."""

import re
from collections.abc import Sequence
from pathlib import Path

from headrace.backends.catalog import BACKENDS
from headrace.contracts.errors import ConfigError
from headrace.contracts.properties import read_properties
from headrace.contracts.settings import Setting, Settings
from headrace.sources.locations import fetch, fetch_folder, is_url, without_secrets
from headrace.sources.secure_mode import check_model

DJL_ENGINES = ("python", "mpi", "deepspeed", "fastertransformer", "onnxruntime", "rust", "rubikon")
JVM_ENGINES = ("pytorch", "tensorflow", "tflite", "tensorrt", "tritonserver", "xgboost", "lightgbm", "mxnet")

_MODEL_ID = "option.model_id"
_ZOO = re.compile(r"djl://ai\.djl\.huggingface\.\w+/([^/?]+(?:/[^/?\d][^/?]*)?).*")  # DJL's zoo mirrors the Hub.
_HUB_FILE = re.compile(r"\w[\w.-]*/[\w.-]+/.+")
_UNSUPPORTED_FILES = {
    **dict.fromkeys(("workflow.json", "workflow.yml", "workflow.yaml"), "workflows"),
    "MAR-INF/MANIFEST.json": "TorchServe archives",
}
_JVM_FILES = {
    "model.pt": "PyTorch",
    "config.pbtxt": "TritonServer",
    "saved_model.pb": "TensorFlow",
    **dict.fromkeys(("model.json", "model.xgb", "model.bst"), "XGBoost"),
}
_IN_JVM = "engines that run inside DJL's JVM are not supported"


def open_model(source: str, defaults: Sequence[Setting], overrides: Sequence[Setting]) -> tuple[Path | None, Settings]:
    """The directory is None for a model that was named by its Hub id. Weights at a URL are downloaded."""
    if re.search(r"(?i)\.(json|ya?ml)$", without_secrets(source)) and "config.json" not in source:
        raise ConfigError(f"{without_secrets(source)}: workflows are not supported")
    model_dir, zoo = None, _ZOO.fullmatch(source)
    if _is_file(source, ".gguf") or _is_file(source, ".onnx"):
        if not is_url(source) and not _HUB_FILE.fullmatch(source):
            fetch(source)  # Reports a missing file before the Hub is asked.
        own = [Setting(_MODEL_ID, source, "the model's name")]
    elif not zoo and (is_url(source) or source.startswith(("/", ".")) or Path(source).expanduser().exists()):
        model_dir = fetch_folder(source)
        file = model_dir / "serving.properties"
        own = read_properties(file) if file.exists() else []
    else:
        own = [Setting(_MODEL_ID, zoo[1] if zoo else source, "the model's name")]
    settings = Settings([*defaults, *own, *overrides])
    _refuse_unsupported(model_dir, settings)
    check_model(model_dir, settings)
    if model_id := settings[_MODEL_ID]:
        if zoo := _ZOO.fullmatch(model_id):
            settings = settings.with_value(_MODEL_ID, zoo[1])
        elif _is_file(model_id, ".onnx"):
            file = fetch(model_id if is_url(model_id) else str((model_dir or Path.cwd()) / model_id))
            settings = settings.with_value(_MODEL_ID, str(file.parent)).with_value("option.model_file", file.name)
        elif is_url(model_id) and _is_file(model_id, ".gguf"):
            settings = settings.with_value(_MODEL_ID, str(fetch(model_id)))
        elif is_url(model_id):
            settings = settings.with_value(_MODEL_ID, str(fetch_folder(model_id)))
    return model_dir, settings


def _is_file(source: str, suffix: str) -> bool:
    return without_secrets(source).lower().endswith(suffix) and not Path(source).is_dir()


def _refuse_unsupported(model_dir: Path | None, settings: Settings) -> None:
    if settings["engine"] not in DJL_ENGINES + JVM_ENGINES:
        backends = f"or in option.engine one of {', '.join(BACKENDS)}"
        raise settings.error("engine", f"expected one of {', '.join(DJL_ENGINES)}, {backends}")
    if settings["engine"] in JVM_ENGINES:
        raise settings.error("engine", f"{_IN_JVM}; use Python, with a Hugging Face model or a model.py")
    if model_dir is None:
        return
    for name, kind in _UNSUPPORTED_FILES.items():
        if (model_dir / name).exists():
            raise ConfigError(f"{model_dir / name}: {kind} are not supported")
    is_ours = settings[_MODEL_ID] or settings["option.entryPoint"]
    if not is_ours and not any((model_dir / name).exists() for name in ("model.py", "config.json", "model.onnx")):
        for name, engine in {**_JVM_FILES, f"{model_dir.name}.pt": "PyTorch"}.items():
            if (model_dir / name).exists():
                raise ConfigError(f"{model_dir / name}: this is for the {engine} engine, and {_IN_JVM}; add a model.py")
