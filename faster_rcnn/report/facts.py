"""The closing section of a report: the data and the versions that produced it."""

import platform
from importlib import metadata

from data_utils.reader import Dataset
from data_utils.settings import DataSettings

PACKAGES = ("faster-rcnn", "torch", "torchvision", "pycocotools", "numpy", "Pillow")


def data_facts(settings: DataSettings, data: Dataset) -> dict[str, object]:
    return {
        "path": [str(path.resolve()) for path in settings.data_paths],
        "format": data.format,
        "classes": list(data.classes),
        **{f"{name} images": len(images) for name, images in data.splits.items()},
        "bad files skipped": data.skipped,
        **{f"note {number}": note for number, note in enumerate(data.notes(), start=1)},
    }


def version_facts() -> dict[str, object]:
    installed = {name: found.version for name in PACKAGES for found in metadata.distributions(name=name)}
    return {"Python": platform.python_version(), **installed}
