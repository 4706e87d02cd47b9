"""`pytest -m cuda`: everything that only a GPU can show."""

import itertools
from unittest import mock

import pytest
import torch
from network.network_helpers import assert_near, assert_same_detections, enliven, photos, targets_for, twins
from toy_data import cli, load, read_results, write_toy_data

import faster_rcnn
from faster_rcnn import Detector
from network_files.det_utils import BalancedSampler
from network_files.fast import matcher, nms, trial
from network_files.fast.cuda_graph import OLDEST_TORCH
from network_files.fast.replay import REPEATS, replayer

pytestmark = pytest.mark.cuda


@pytest.fixture
def exact(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def on_gpu(images, targets):
    return [image.cuda() for image in images], [{key: value.cuda() for key, value in t.items()} for t in targets]


@pytest.mark.parametrize("name", ["mobilenet_v2", "mobilenet_v2_fpn", "resnet50_fpn", "resnet50_fpn_v2"])
def test_detections_and_gradients_are_torchvisions(name, exact):
    ours, theirs = (model.cuda() for model in twins(name, proposals=(40, 60)))
    images, targets = on_gpu(photos(), targets_for(photos()))
    with torch.no_grad():
        assert_same_detections(ours(images), theirs(images))
    ours.rpn.sampler = BalancedSampler(10**6, 0.5)
    theirs.rpn.fg_bg_sampler.batch_size_per_image = 10**6
    for model in (ours, theirs):
        sum(model.train()(images, targets).values()).backward()
    for (key, a), b in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        if b.grad is not None:
            assert_near(a.grad, b.grad, 2e-2, key)


@pytest.fixture
def new_trials(monkeypatch):
    """The clock says that whatever is timed first, the kernel, is the faster."""
    ticks = itertools.count()
    monkeypatch.setattr(trial, "seconds", lambda *_: next(ticks))
    for module in (matcher, nms):
        monkeypatch.setattr(module, "TRIAL", trial.Trial(module.TRIAL.name, module.TRIAL.title, module.TRIAL.agree))
    return matcher.TRIAL, nms.TRIAL


def small(name):
    return enliven(faster_rcnn.create_model(name, 4, min_size=128, max_size=192, proposals=(600, 100))).cuda()


@pytest.mark.parametrize("name", ["resnet50_fpn", "mobilenet_v2", "dinov2_fpn"])
def test_the_kernels_run_and_give_the_plain_results(name, exact, new_trials, monkeypatch):
    kernels = pytest.importorskip("network_files.fast.kernels")
    for kernel in ("survivors", "best_overlaps"):
        monkeypatch.setattr(kernels, kernel, mock.Mock(wraps=getattr(kernels, kernel)))
    model, batch = small(name).train(), on_gpu(photos(), targets_for(photos()))

    def losses():
        torch.manual_seed(1)
        with torch.no_grad():
            return model(*batch)

    plain = losses()
    for _ in range(trial.PLAIN_CALLS + trial.TRIALS):
        losses()
    assert all(one.verdicts and all(one.verdicts.values()) for one in new_trials)
    kernels.survivors.reset_mock(), kernels.best_overlaps.reset_mock()
    torch.testing.assert_close(losses(), plain, rtol=1e-3, atol=1e-4)
    assert (kernels.survivors.call_count, kernels.best_overlaps.call_count) == (1, 2)


@pytest.mark.skipif(torch.__version__ < OLDEST_TORCH, reason="records no graph")
@pytest.mark.parametrize("name", ["resnet50_fpn", "mobilenet_v2", "dinov2_fpn"])
def test_graphs_follow_each_other_and_give_the_eager_results(name, exact):
    model = small(name)
    eager, graphed = (Detector(model, ["a", "b", "c"], cuda_graph=wanted) for wanted in (False, True))
    eager.engine.amp = graphed.engine.amp = False
    for size in ((120, 170), (150, 110), (120, 170)):
        replays = replayer.replays
        for image in photos([size] * (REPEATS + 4)):
            found = graphed.predict(image, 0.05)
        expected = eager.predict(image, 0.05)
        assert replayer.replays > replays and len(expected)
        assert found.scores == pytest.approx(expected.scores, abs=1e-3)


@pytest.mark.parametrize("flags", [[], ["--no-amp"], ["--compile"], ["--device", "0,1", "--sync-bn"]], ids=" ".join)
def test_a_run_learns_on_the_gpu_and_goes_on_on_the_cpu(tmp_path, flags):
    if "0,1" in flags and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    data, run = write_toy_data(tmp_path / "data", train=160, val=9), tmp_path / "run"
    options = ["--init", "none", "--min-size", 128, "--epochs", 6, "--workers", 2, *flags]
    assert cli("train", "--data-path", data, "--output-dir", run, *options) == 0
    assert read_results(run)[-1]["AP50"] > 0.8
    photo = data / "JPEGImages/toy160.png"
    on_cuda, on_cpu = (Detector.load(run, device).predict(photo, 0.5) for device in ("cuda", "cpu"))
    assert sorted(on_cuda.names) == sorted(on_cpu.names) != []
    assert cli("train", "--resume", run, "--epochs", 7, "--device", "cpu", "--no-compile") == 0
    assert load(run / "last.pth")["epoch"] == 7
