"""Traces that PyTorch and JAX write on a real GPU."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

import gpugauge as gg

pytestmark = pytest.mark.gpu

JAX = """
import contextlib, sys, time
import jax, jax.numpy as jnp, numpy as np

def loss(weights, x):
    for number, layer in enumerate(weights):
        with jax.named_scope("model"), jax.named_scope(f"layer{number}"):
            x = jnp.tanh(x @ layer)
    with jax.named_scope("loss"):
        return (x ** 2).mean()

@jax.jit
def step(weights, x):
    value, gradients = jax.value_and_grad(loss)(weights, x)
    with jax.named_scope("update"):
        return [w - g for w, g in zip(weights, gradients)], value

weights, batch = [jnp.ones((2048, 2048))] * 3, np.ones((2048, 2048), np.float32)
jax.block_until_ready(step(weights, jax.device_put(batch)))
time.sleep(0.5)
with jax.profiler.trace(sys.argv[1]) if sys.argv[1:] else contextlib.nullcontext():
    for number in range(20):
        with jax.profiler.StepTraceAnnotation("train", step_num=number):
            with jax.profiler.TraceAnnotation("compute"):
                jax.block_until_ready(step(weights, jax.device_put(batch)))
"""
TORCH = """
import sys, torch
model, x = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU()).cuda(), torch.ones(8, 64)

def step():
    model(x.cuda()).sum().backward()

step()
with torch.profiler.profile(with_stack=True, record_shapes=True, with_modules=True) as profiler:
    step()
    torch.cuda.synchronize()
profiler.export_chrome_trace(sys.argv[1])
"""


def run(folder, framework, code, *before, after=()):
    if find_spec(framework) is None:
        pytest.skip(f"needs {framework}")
    (folder / "program.py").write_text(code)
    # Without autotuning, two runs choose the same kernels.
    settings = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_FLAGS": "--xla_gpu_autotune_level=0"}
    command = [sys.executable, *before, "program.py", *after]
    subprocess.run(command, cwd=folder, env=os.environ | settings, check=True)


def test_a_jax_trace_holds_the_work_that_a_recording_does(tmp_path):
    run(tmp_path, "jax", JAX, after=["trace"])
    run(tmp_path, "jax", JAX, "-m", "gpugauge", "run", "-o", "run.gauge", "--", sys.executable)
    traced, recorded = gg.open(tmp_path / "trace"), gg.open(tmp_path / "run.gauge")
    count = len(traced.table("work"))
    last = f"(select * from work order by start_ns desc limit {count})"
    totals = f"select kind, grid, block, registers, bytes, count(*) from {last} group by all order by all"
    assert traced.sql(totals).to_pylist() == recorded.sql(totals).to_pylist()
    assert len(traced.table("frames")) == 20 and traced.table("work")["frame"].null_count == 0
    scopes = set(traced.table("work")["scope"].to_pylist())
    assert "compute/jit(step)/jvp(loss)" in scopes
    # The layers are equal, so XLA may give them one kernel. No layer may then get another's product.
    products = "select count(*) as n from work where scope like '%/jvp(model)/layer%' and op = 'dot_general'"
    assert set(traced.sql(f"{products} group by scope")["n"].to_pylist()) <= {20}


def test_a_pytorch_trace_charges_backward_work_to_its_module(tmp_path):
    run(tmp_path, "torch", TORCH, after=["trace.json"])
    capture = gg.open(tmp_path / "trace.json")
    assert capture.table("work")["stack"].null_count == 0
    products = capture.sql(
        "select count(distinct stack) as stacks, count(*) as n from work where op like '%mm'"
    )
    assert products["stacks"][0].as_py() == 1 and products["n"][0].as_py() >= 2
    assert capture.sql('select distinct file from stacks where "user"').to_pylist() == [
        {"file": "program.py"}
    ]
    assert "Linear_0" in capture.table("stacks")["module"].to_pylist()
