"""The GPU's kernels without a GPU: Triton's interpreter and compiler, and the trial that every kernel has to pass."""

from functools import partial
from pathlib import Path

import pytest
import torch
from toy_data import ROOT, finish, start

from network_files.fast import trial


def test_the_kernels_equal_the_plain_code_in_the_interpreter():
    pytest.importorskip("triton")
    cases = Path(__file__).with_name("interpreted_kernels.py")
    assert "4 passed" in finish(start("-m", "pytest", "-q", "-p", "no:cacheprovider", cases, TRITON_INTERPRET="1"))


@pytest.mark.parametrize("architecture", [75, 86, 90])
def test_the_kernels_compile(architecture):
    module = pytest.importorskip("network_files.fast.kernels")
    from triton import compile
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    of_matcher = "*fp32 *fp32 *fp32 *i64 *fp32 *i1 i32 i32 i32"
    for kernel, types, constants in (
        (module.nms_kernel, "*fp32 *i64 *i32 *i32 i32 fp32", {"TILE": module.TILE, "SPAN": module.SPAN}),
        (module.match_kernel, of_matcher, {"SECOND_PASS": False, "BLOCK": module.CANDIDATES}),
        (module.match_kernel, of_matcher, {"SECOND_PASS": True, "BLOCK": module.CANDIDATES}),
    ):
        signature = dict(zip(kernel.arg_names, [*types.split(), "constexpr", "constexpr"], strict=True))
        binary = compile(ASTSource(kernel, signature, constants), GPUTarget("cuda", architecture, 32), module.OPTIONS)
        assert len(binary.asm["cubin"]) > 1000


@pytest.mark.parametrize(
    ("fast", "is_slow", "line"),
    [
        (torch.clone, False, ""),
        (torch.clone, True, "It is not used for some sizes: it is no faster on this GPU.\n"),
        (torch.neg, False, "It is not used for some sizes: its result differs from PyTorch's on this GPU.\n"),
        (lambda _: 1 / 0, False, "It is not used: it cannot run here (division by zero).\n"),
    ],
)
def test_a_kernel_is_used_only_once_it_has_been_equal_and_faster(
    tried_on_the_cpu, monkeypatch, capsys, fast, is_slow, line
):
    if is_slow:
        monkeypatch.setattr(trial, "seconds", lambda *_: 1)
    one, x = trial.Trial("it", "It", torch.equal), torch.ones(2)
    assert [one.run(partial(fast, x), lambda: x, x, [2]) is x for _ in range(6)] == [True] * 4 + [bool(line)] * 2
    assert capsys.readouterr().out == line


def test_a_verdict_holds_only_for_calls_of_its_size(tried_on_the_cpu):
    def wrong_when_large(x):
        return x + (len(x) > 100)

    one = trial.Trial("it", "It", torch.equal)
    for x in [torch.ones(5)] * 6 + [torch.ones(500)] * 6 + [torch.ones(6)]:
        assert torch.equal(result := one.run(partial(wrong_when_large, x), lambda x=x: x, x, x.shape), x)
    assert result is not x and list(one.verdicts.values()) == [True, False]


def test_a_warm_time_leaves_out_the_trials(monkeypatch):
    costs = iter([9, 1, 50, 8, 0.5])  # cuDNN's plans, a plain call, the compiler, the second trial, and the kernel
    monkeypatch.setattr(trial, "seconds", lambda *_: next(costs))
    assert trial.warm_seconds(print, torch.device("cuda")) == 0.5


def test_the_gpu_benchmark_rehearses():
    output = finish(start(ROOT / "benchmarks/gpu.py", "--rehearse", "mobilenet_v2", "loader"))
    assert "with live batch norm" in output and "+ cuda_graph" in output and "(0 passes" not in output
    assert "A batch of 8" in output
