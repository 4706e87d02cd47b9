"""`export`: a detector as one file. The work is in `faster_rcnn.exporting`, which is slow to import."""

from faster_rcnn.options import with_changes
from faster_rcnn.settings import ExportSettings as Settings


def run(settings: Settings) -> None:
    settings = with_changes(settings, weights_path=settings.weights())
    from faster_rcnn.exporting.export import export

    export(settings)
