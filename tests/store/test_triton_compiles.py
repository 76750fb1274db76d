"""Triton's compiler takes the programs as the kernel launches them, which needs no GPU."""

import os
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from lightning_shard.store.codec import EXACT
from lightning_shard.store.kernels.triton import kernel as triton_kernel
from tests.ranks import SIMULATED, Ranks
from tests.store.test_triton import CODECS, RULES, worked

triton = pytest.importorskip("triton")

MOVE_ROWS = {"_gather", "_sum_chunks", "_sum_runs", "_step_rows"}
PROGRAMS = {"_make_keys", "_group", *MOVE_ROWS}


def compiled_for(capability, folder, cases):
    """Each program's PTX, once for each time that it is compiled. Nothing runs, so all results are garbage."""
    from triton.backends.compiler import GPUTarget

    os.environ["TRITON_CACHE_DIR"] = str(folder)
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    binaries = {}

    def only_compile(function, grid):
        def launch(*arguments, **options):
            binary = function.warmup(*arguments, grid=grid, **options)
            assert binary.asm["cubin"]
            binaries[binary.hash] = (binary.name, binary.asm["ptx"])

        return launch

    with (
        mock.patch.object(triton.JITFunction, "__getitem__", only_compile),
        mock.patch.object(triton_kernel, "is_interpreted", return_value=True),  # so that it takes CPU tensors
        mock.patch("tests.store.test_triton.assert_close"),
    ):
        for seed, (codec, rule, width, count) in enumerate(cases):
            worked("triton", seed, CODECS[codec], RULES[rule], width, count)
            kernel, ids = EXACT.new_kernel("triton"), torch.arange(count + seed)[seed:]
            _, faults = kernel.make_keys(ids, ((count,), (9,), (0,)), (ids[1:], ids) if seed % 2 else None)
            kernel.route(ids, ids, faults if seed % 2 else None)
    return list(binaries.values())


def compile_on_a_rank(capability, folder, cases):
    with Ranks(1, SIMULATED) as rank:
        (binaries,) = rank.run(compiled_for, capability, folder, cases, seconds=280)
    assert {name for name, _ in binaries} == PROGRAMS
    for name, ptx in binaries:
        assert re.search(rf"\.target sm_{capability}", ptx), name
        assert not re.search(r"\b(atom|red)\.", ptx), name
    return binaries


def assert_rows_move_as_vectors(binaries):
    for name, ptx in binaries:
        if name in MOVE_ROWS:
            assert re.search(r"ld\.global\.v[24]\.b32", ptx), name
            assert not re.search(r"(ld|st)\.global\.b16", ptx), name
        if name in MOVE_ROWS - {"_sum_chunks"}:  # which stores a single row
            assert re.search(r"st\.global\.v[24]\.b32", ptx), name


def test_each_program_compiles_once_with_vector_loads_whatever_the_batch(tmp_path):
    binaries = compile_on_a_rank(90, tmp_path, [(0, 1, 64, count) for count in (1, 16, 64, 333, 1024)])
    assert len(binaries) == len(PROGRAMS)
    assert_rows_move_as_vectors(binaries)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_every_rule_compiles_for_float32_and_bf16_with_vector_loads(tmp_path, capability):
    cases = [(codec, rule, 128, 100) for codec in range(len(CODECS)) for rule in range(len(RULES))]
    assert_rows_move_as_vectors(compile_on_a_rank(capability, tmp_path, cases))


@pytest.mark.slow
def test_odd_and_wide_rows_compile(tmp_path):
    compile_on_a_rank(80, tmp_path, [(0, 2, 1, 100), (1, 4, 10, 100), (1, 2, 1030, 100)])
