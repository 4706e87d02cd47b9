import pytest

from network_files.fast import matcher, trial
from network_files.fast import nms as fast_nms


@pytest.fixture
def tried_on_the_cpu(monkeypatch):
    """The clock says that whatever is timed first, the kernel, is the faster."""
    ticks = iter(range(10**6))
    monkeypatch.setattr(trial, "DEVICES", {"cpu"})
    monkeypatch.setattr(trial, "seconds", lambda *_: next(ticks))
    for module in (matcher, fast_nms):
        monkeypatch.setattr(module, "TRIAL", trial.Trial(module.TRIAL.name, module.TRIAL.title, module.TRIAL.agree))
