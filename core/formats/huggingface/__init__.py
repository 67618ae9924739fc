"""A model's folder as Hugging Face lays it out, with its weights in one file or in shards."""

from arrayfs.core.formats.descriptor import Format, Lazy

FORMAT = Format(
    "huggingface",
    open_folder=Lazy(__name__, "folder:open_folder"),
    open_file=Lazy(__name__, "folder:open_file"),
    guess_folder=Lazy(__name__, "folder:guess_folder"),
    guess_file=Lazy(__name__, "folder:guess_file"),
    markers=("model.safetensors.index.json", "model.safetensors"),
    suffixes=(".index.json",),
)
