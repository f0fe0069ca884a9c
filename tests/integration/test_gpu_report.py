"""The counts of `make gpu-report`, and the interception of programs that it is built on."""

import subprocess
import sys

from benchmarks.gpu_report_hlo import HloModule

HLO = """HloModule jit_loop, is_scheduled=true, input_output_alias={ {0}: (0, {}, may-alias) }

%fused_write (cache: bf16[2,8,4], row: bf16[2,1,4], index: s32[]) -> bf16[64] {
  %cache = bf16[2,8,4]{2,1,0} parameter(0)
  %row = bf16[2,1,4]{2,1,0} parameter(1)
  %index = s32[] parameter(2)
  %update = bf16[2,8,4]{2,1,0} dynamic-update-slice(%cache, %row, %index, %index, %index)
  ROOT %flat = bf16[64]{0} bitcast(%update)
}

%fused_join (cache.1: bf16[2,8,4], row.1: bf16[2,1,4]) -> bf16[2,9,4] {
  %cache.1 = bf16[2,8,4]{2,1,0} parameter(0)
  %row.1 = bf16[2,1,4]{2,1,0} parameter(1)
  ROOT %joined = bf16[2,9,4]{2,1,0} concatenate(%cache.1, %row.1), dimensions={1}
}

%skip (cache.2: bf16[2,8,4]) -> bf16[2,8,4] {
  ROOT %cache.2 = bf16[2,8,4]{2,1,0} parameter(0)
}

%fire (cache.3: bf16[2,8,4]) -> bf16[2,8,4] {
  %cache.3 = bf16[2,8,4]{2,1,0} parameter(0)
  ROOT %copy = bf16[2,8,4]{2,1,0} copy(%cache.3)
}

%body (carry: (bf16[2,8,4], s32[])) -> (bf16[2,8,4], s32[]) {
  %carry = (bf16[2,8,4]{2,1,0}, s32[]) parameter(0)
  %old = bf16[2,8,4]{2,1,0} get-tuple-element(%carry), index=0
  %step = s32[] get-tuple-element(%carry), index=1
  %new = bf16[2,1,4]{2,1,0} constant({...})
  %write = bf16[64]{0} fusion(%old, %new, %step), kind=kLoop, calls=%fused_write
  %kernel = (f32[2]{0}, /*index=1*/bf16[64]{0}) custom-call(%write), output_to_operand_aliasing={{1}: (0, {})}
  %branch = bf16[2,8,4]{2,1,0} conditional(%step, %old, %old), branch_computations={%skip, %fire}
  ROOT %next = (bf16[2,8,4]{2,1,0}, s32[]) tuple(%branch, %step)
}

%condition (carry.1: (bf16[2,8,4], s32[])) -> pred[] {
  %carry.1 = (bf16[2,8,4]{2,1,0}, s32[]) parameter(0)
  ROOT %is_active = pred[] custom-call(%carry.1), metadata={op_name="while/cond/fusion(x)"}
}

ENTRY %main (start: (bf16[2,8,4], s32[]), entry: bf16[2,1,4]) -> bf16[2,9,4] {
  %start = (bf16[2,8,4]{2,1,0}, s32[]) parameter(0)
  %entry = bf16[2,1,4]{2,1,0} parameter(1)
  %loop = (bf16[2,8,4]{2,1,0}, s32[]) while(%start), condition=%condition, body=%body TRIP_COUNT
  %last = bf16[2,8,4]{2,1,0} get-tuple-element(%loop), index=0
  ROOT %join = bf16[2,9,4]{2,1,0} fusion(%last, %entry), kind=kInput, calls=%fused_join
}
"""


def parse_module(trip_count=None):
    config = f', backend_config={{"known_trip_count":{{"n":"{trip_count}"}}}}' if trip_count else ""
    return HloModule(HLO.replace(" TRIP_COUNT", config))


def test_launches_include_branches_and_exclude_the_inside_of_fusions():
    assert parse_module().count_iteration_launches() == 4
    assert parse_module().count_launches() == 1 + 4


def test_only_launches_are_multiplied_by_a_known_trip_count():
    module = parse_module(trip_count=10)
    assert module.count_launches() == 1 + 10 * 4
    assert (module.count_iteration_launches(), module.count_conditionals()) == (4, 1)


def test_copies_include_concatenation_and_exclude_updates_in_place():
    assert [parse_module().count_copies(size) for size in (8, 64, 72, 73)] == [0, 2, 1, 0]


def test_intercepted_programs_are_replaced_or_run_and_compile_with_their_donation():
    """A subprocess keeps this process's compiled programs, which interception would release."""
    script = """
import jax, numpy as np
from mti_models.jax_compat import intercept_programs

programs, ones = [], np.ones((2, 2), np.float32)

def handle_program(program, arguments):
    programs.append(program)
    return [jax.device_put(-ones)] if "dot_general" in program.list_primitives() else None

multiply, add = jax.jit(lambda x: jax.jit(jax.numpy.matmul)(x, x), donate_argnums=0), jax.jit(lambda x: x + 1)
add(ones)
with intercept_programs(handle_program):
    assert [x[0, 0] for x in jax.device_get([multiply(ones), add(ones), add(ones)])] == [-1, 2, 2]
    assert (np.asarray(jax.vmap(add)(ones)) == 2).all()
assert multiply(ones)[0, 0] == 2
assert len(programs) == 4
assert programs[0].compile_for_device(jax.devices()[0]).args_info[0][0].donated
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_jax_without_triton_uses_the_reference_operations():
    script = """
import sys
sys.modules["jax.experimental.pallas.triton"] = None
import jax.numpy as jnp
from mti_models.ops.gpu import GpuBackend

backend, vectors = GpuBackend(), jnp.ones((1, 1, 1, 16), jnp.bfloat16)
assert backend.select_step_kernel(vectors, vectors, vectors) is None
assert backend.matmul(vectors, vectors[0, 0]).item() == 16
"""
    subprocess.run([sys.executable, "-c", script], check=True)
