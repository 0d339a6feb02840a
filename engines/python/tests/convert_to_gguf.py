"""Runs llama.cpp's converter on small test models, in one process. Each FOLDER becomes FOLDER.gguf.

    python convert_to_gguf.py LLAMA_CPP_SOURCE TYPE FOLDER...

The converter knows only published tokenizers, so it is told that each of these is a plain byte-level BPE.
"""

import json
import sys
from pathlib import Path

source, precision, *folders = sys.argv[1:]
sys.path[:0] = source, f"{source}/gguf-py"

import conversion  # noqa: E402
import convert_hf_to_gguf  # noqa: E402
from conversion.base import TextModel  # noqa: E402

TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
for folder in folders:
    config = json.loads(Path(folder, "config.json").read_text())
    model_class = conversion.get_model_class(config["architectures"][0])
    model_class.set_vocab = TextModel._set_vocab_gpt2
    flags = ["--no-mtp"] if getattr(model_class, "supports_mtp_export", False) else []
    sys.argv[1:] = folder, "--outtype", precision, "--outfile", f"{folder}.gguf", *flags
    convert_hf_to_gguf.main()
