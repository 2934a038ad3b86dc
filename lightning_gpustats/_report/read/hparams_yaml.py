"""Reads the hparams.yaml that Lightning's loggers write, for a run whose run.json records no hyperparameters.

The file may have tags that name any Python object. None is imported, called or unpickled.
"""

import contextlib
import functools
import posixpath
from typing import Any

from lightning_gpustats._format.hyperparameters import flattened
from lightning_gpustats._format.schema import Hyperparameter
from lightning_gpustats._report.read.files import checked_size
from lightning_gpustats._report.read.run import Run

# A larger file holds a model's weights, and would take seconds to parse.
_LARGEST_FILE = 2**16
_SETTINGS_CLASSES = ("Namespace", "AttributeDict")


def hyperparameters_of(run: Run) -> dict[str, Hyperparameter] | None:
    """None if run.json records none, and the file is missing, too large or damaged."""
    if (recorded := (run.unread_description or run.description).hyperparameters) is not None:
        return recorded
    folder = run.path if run.path.is_dir() else run.path.parent
    with contextlib.suppress(Exception):  # PyYAML's constructors raise built-in errors as well as its own.
        checked_size(path := folder / "hparams.yaml", _LARGEST_FILE)
        if isinstance(content := _loader()(path.read_bytes()).get_single_data(), dict):
            return flattened(content)
    return None


@functools.cache
def _loader() -> Any:
    import yaml  # type: ignore[import-untyped]

    # The loader that is written in C is faster, but deep nesting overflows its stack.
    class Loader(yaml.SafeLoader):  # type: ignore[misc]
        def flatten_mapping(self, node: object) -> None:
            """Lightning writes no merge keys, and a few lines of them can expand to gigabytes."""

    Loader.add_multi_constructor("", _stand_in)
    return Loader


def _stand_in(loader: Any, tag: str, node: Any) -> object:
    """For a tagged object, what `flattened` would have made of the object itself."""
    name = tag.replace(":", ".").replace("/", ".").rpartition(".")[2]
    if name == "tuple":
        return loader.construct_sequence(node)
    if name.endswith("Path") and node.id == "sequence":
        return posixpath.join("", *map(loader.construct_scalar, node.value))
    if name in _SETTINGS_CLASSES and node.id == "mapping":
        fields = loader.construct_mapping(node)
        return fields.get("dictitems", fields)
    return name if "python/name:" in tag else f"<{name}>"
