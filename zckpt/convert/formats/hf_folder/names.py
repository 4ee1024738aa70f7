"""The names that transformers gives the files of a model's weights."""

import re

from zckpt.convert.files.outputs import FolderKind
from zckpt.convert.request import INDEX_ENDING

SINGLE = "model.safetensors"
INDEX = f"model{INDEX_ENDING}"

KIND = FolderKind(re.compile(r"model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json"), (SINGLE, INDEX))
