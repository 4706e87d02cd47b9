"""The work of `validate`: a split's detections, from a model or a file, then scores and a report."""

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
from torch import nn

from data_utils.dataset import load_for_scoring
from data_utils.disk.naming import fresh_folder, reserved
from data_utils.errors import BadFile, UserError
from data_utils.image_set import ImageSet
from data_utils.labelling import ClassChoice, names_of_boxes
from data_utils.log import log
from data_utils.pictures.images import load_annotated
from data_utils.problems import Kind, Problem, listed, some
from data_utils.reader import Dataset, Reader
from data_utils.records import AnnotatedImage, Detections
from data_utils.settings import DataSettings
from faster_rcnn.facts import data_facts, version_facts
from faster_rcnn.inference.engines import Engine, load_engine
from faster_rcnn.inference.torch_engine import TorchEngine
from faster_rcnn.models import classes_of, configure
from faster_rcnn.options import given, to_plain
from faster_rcnn.report import write_report
from faster_rcnn.saved_models import COCO_CLASSES
from faster_rcnn.settings import ValidateSettings as Settings
from faster_rcnn.weights import rows_by_name
from train_utils.dataset import DetectionDataset
from train_utils.devices import default_workers, parse_devices
from train_utils.distributed import Group, join
from train_utils.evaluation import Evaluation, Validator
from train_utils.loader import Loader, Source
from train_utils.progress import ProgressBar
from train_utils.randomness import keeping_random_state
from train_utils.run_folder import LAST
from train_utils.scoring import Scores, detection_cap, read_coco_results, score, write_coco_results, write_scores

RESULTS = Path("validation_results")


@keeping_random_state()
def validate(settings: Settings, module: nn.Module | None = None) -> Scores:
    if settings.output_dir and (settings.output_dir / LAST).exists():
        raise UserError(f"{settings.output_dir} holds a run, whose report would be lost. Choose another --output-dir.")
    with join(parse_devices(settings.device)) as group, ExitStack() as held:
        if module is not None:  # the user's: flags hold for this call alone
            held.callback(module.to, next(module.parameters()).device)
        if module is None or settings.weights_path:
            source = settings.detections or group.on_first(settings.weights)
            engine = None if settings.detections else _engine(settings, source, group, module)
            where, split, data = load_split(settings, engine)
        else:
            where, split, data = load_split(settings, None)
            every = Reader(replace(where, only=())).assemble({}).classes if where.only else ()
            classes = every if classes_of(module) == len(every) + 1 else data.classes
            source, engine = Path(type(module).__name__), TorchEngine.of(module.to(group.device), classes, settings.amp)
            held.callback(configure, module, engine.settings)
            engine.settings = engine.settings.changed(**settings.model_changes())
        known = engine.classes if engine else data.classes
        if settings.num_classes not in (None, len(known)):
            raise UserError(f"--num-classes is {settings.num_classes}, but there are {len(known)}: {some(known, 20)}.")
        images: Sequence[AnnotatedImage] = data.splits[split]
        data.refuse_inside(settings.output_dir or RESULTS)
        if named := settings.output_dir:
            group.on_first(lambda: held.enter_context(reserved(named)))
        group.say("\n".join([f"Scoring {source} on {len(images)} images: {split} of {where.where}", *data.notes()]))

        cap = detection_cap(images, settings.max_detections)
        if engine is None:
            trust_ids = data.format == "COCO" and len(where.data_paths) == 1
            detections = read_coco_results(source, images, list(data.result_labels), trust_ids=trust_ids)
            labels = list(data.result_labels.values())
        else:
            # A cap that training raised stays, so that both give one score. An ONNX file's cannot be changed.
            may_rise = isinstance(engine, TorchEngine) and not settings.max_detections
            cap = max(cap if may_rise else 0, engine.settings.max_detections)
            if (most := data.splits[split].object_counts.max()) > cap:
                group.say(f"An image has {most} objects, and the model gives at most {cap}: see --max-detections.")
            evaluation = detect_all(engine, data.splits[split], cap, settings, group)
            data = _without_failures(data, split, evaluation, where, group)
            images, detections, labels = evaluation.images, evaluation.detections, labels_in(data, where, engine)
        detections = [relabelled(one, labels) for one in detections]

        def finish() -> Scores:
            folder = settings.output_dir or fresh_folder(RESULTS, split)
            scores = score(images, data.classes, detections, cap)
            write_scores(folder, scores, split=split, skipped_files=data.skipped)
            if engine:
                ids = {label: id for id, label in reversed(data.result_labels.items()) if label}
                write_coco_results(folder / "detections.json", images, [ids[k] for k in sorted(ids)], detections)
            facts = {
                "Scored": {"file": str(source), "split": split} | (to_plain(engine.settings) if engine else {}),
                "Data": data_facts(where, data),
                "Versions": version_facts(),
            }
            title = f"{source.name} on {where.data_name}, {split}"
            write_report(
                folder, title=title, scores=scores, images=images, detections=detections, history=[], facts=facts
            )
            log.info(f"{scores.summary()}\n\nScores: {folder / 'record_mAP.txt'}\nReport: {folder / 'report.html'}")
            return scores

        return group.on_first(finish)


def _engine(settings: Settings, path: Path, group: Group, module: nn.Module | None) -> Engine:
    model, changes = settings.model if module is None else module, settings.model_changes()
    device = group.device if settings.device or path.suffix.lower() != ".onnx" else None
    return load_engine(path, device, model=model, classes=settings.classes, amp=settings.amp, **changes)


def load_split(settings: Settings, engine: Engine | None) -> tuple[DataSettings, str, Dataset]:
    """On the run's own data, the run's choices hold unless a flag says otherwise. Its choice of classes always does."""
    names = [field.name for field in fields(DataSettings)]
    flags = {name: value for name, value in given(settings).items() if name in names}
    checkpoint = engine.checkpoint if engine else None
    run = (checkpoint and checkpoint.data) or DataSettings()
    where = replace(replace(run, classes=None), **flags)
    same_place = [path.resolve() for path in where.data_paths] == [path.resolve() for path in run.data_paths]
    if not same_place:
        where = replace(DataSettings(only=run.only, rename=run.rename), **flags)
    split = settings.split or where.val_split
    # YOLO labels without names count a model's classes in their order; but never torchvision's, which have gaps.
    classes = engine.classes if engine else None
    reader = Reader(where, None if classes == COCO_CLASSES else classes, run.classes if same_place else None)
    if classes == COCO_CLASSES:
        where = _in_the_datas_words(where, names_of_boxes(reader.listing))
        reader.choice, reader.model_classes = ClassChoice(where), classes
    return where, split, load_for_scoring(reader, split, checkpoint.record if checkpoint else None, same_place)


def _in_the_datas_words(where: DataSettings, written: set[str]) -> DataSettings:
    """A COCO detector is scored on the data's classes alone, and under their names: airplane is VOC's aeroplane."""
    names = sorted(set(ClassChoice(where).of_data(written).values()))
    rows = zip(names, rows_by_name(names, COCO_CLASSES)[1:], strict=True)
    rules = [
        f"{COCO_CLASSES[row - 1]}={name}"
        for name, row in rows
        if row and COCO_CLASSES[row - 1] not in written | {*names}
    ]
    return replace(where, rename=(*where.rename, *rules), only=where.only or tuple(names))


def labels_in(data: Dataset, where: DataSettings, engine: Engine) -> list[int]:
    """The data's label for each of the model's classes, or 0."""
    names = ClassChoice(where).of_model(engine.classes)
    return [data.classes.index(names[name]) + 1 if name in names else 0 for name in engine.classes]


def detect_all(engine: Engine, images: ImageSet, cap: int, settings: Settings, group: Group) -> Evaluation:
    if isinstance(engine, TorchEngine):
        engine.settings = engine.settings.changed(max_detections=cap, proposals=settings.proposals)
        configure(engine.model, engine.settings)
        workers = default_workers(group.device) if settings.workers is None else settings.workers
        dataset, amp = DetectionDataset(images), False
        with suppress(BadFile):  # the loader will report it
            amp = engine.uses_float16(load_annotated(images[0]))
        with closing(Loader(group.device, min(workers, len(images)), val=Source(dataset))) as loader:
            options = group, amp, loader, settings.batch_size or 0
            evaluation = Validator(dataset, engine.classes, *options, with_loss=False).detect(engine.model)
        assert evaluation is not None  # nothing interrupts it
        return evaluation
    found, failures = {}, []
    with closing(ProgressBar("Evaluating", len(images), show=group.is_first)) as progress:
        for index, image in enumerate(images):
            try:
                [found[index]] = engine([load_annotated(image)])
            except BadFile as error:
                failures.append(str(error))
            progress.advance()
    return Evaluation([images[index] for index in found], list(found.values()), None, failures)


def _without_failures(data: Dataset, split: str, evaluation: Evaluation, where: DataSettings, group: Group) -> Dataset:
    if evaluation.failures and not where.skip_bad_files:
        raise UserError(f"Loading failed:{listed(evaluation.failures)}\nPut that right, or add --skip-bad-files.")
    for failure in evaluation.failures:
        group.say(f"Skipped: {failure}")
    problems = (*data.problems, *(Problem(Kind.BAD, failure) for failure in evaluation.failures))
    return replace(
        data,
        splits={split: ImageSet.of(evaluation.images) if evaluation.failures else data.splits[split]},
        problems=problems,
    )


def relabelled(detections: Detections, labels: Sequence[int]) -> Detections:
    """Label k becomes `labels[k - 1]`, and is dropped if that is 0."""
    new = np.array(labels, dtype=np.int64)[detections.labels - 1]
    kept = new > 0
    return replace(detections, boxes=detections.boxes[kept], scores=detections.scores[kept], labels=new[kept])
